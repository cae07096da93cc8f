/* The daemon's log: one line on standard error for each call, safe from any thread.
 *
 * Control characters become '?', so a client's text cannot forge a line. Under systemd each line
 * carries its priority. The calls leave errno alone. */
#ifndef UOPD_LOG_H
#define UOPD_LOG_H

void log_info(const char *format, ...) __attribute__((format(printf, 1, 2)));
void log_warning(const char *format, ...) __attribute__((format(printf, 1, 2)));
void log_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
