/* Keeps a stranger's text from steering the terminal or the log that shows it. */
#ifndef UOPD_TEXT_H
#define UOPD_TEXT_H

#include <stddef.h>
#include <stdint.h>

/* If UTF-8 `text` starts with a character that acts rather than shows (a C0 or C1 control, a line
 * separator, or one that changes the direction of writing), stores it and returns its length in
 * bytes. Otherwise returns 0. */
size_t text_control(const char *text, uint32_t *character);

/* Replaces each such character with '?'. */
void text_make_printable(char *text);

/* The start of `text`, made printable: room for any name in a batch file. */
struct shown {
    char text[256];
};
struct shown text_shown(const char *text);

#endif
