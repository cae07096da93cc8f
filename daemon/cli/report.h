/* The daemon's status, from its JSON to text for people or for Prometheus. */
#ifndef UOPD_REPORT_H
#define UOPD_REPORT_H

#include <jansson.h>

/* Each prints to standard output. */
void report_status(const json_t *status, const char *socket);
void report_models(const json_t *status);
void report_metrics(const json_t *status);

#endif
