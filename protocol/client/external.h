/* Fills a model's external buffer from the file that its loader names. */
#ifndef UOPD_EXTERNAL_H
#define UOPD_EXTERNAL_H

#include "protocol/client/client.h"

/* Hears how many bytes of the weights are loaded. */
typedef void load_progress(uint64_t done, uint64_t total);

/* What a load needs beside a batch file and its weights. */
struct load_extras {
    const char *external; /* NULL, or the path of the file for its external buffer */
    load_progress *on_progress;
    bool only_saves; /* the model will never run, and so needs no such file */
};

/* The file must be as large as the view, and not change meanwhile. */
bool external_load(uopd_session *session, struct uopd_view view, struct load_extras extras,
                   struct error *error);

#endif
