/* Gives a loaded instance a name in the daemon, and attaches to one that has a name. */
#ifndef UOPD_PUBLISH_H
#define UOPD_PUBLISH_H

#include "protocol/client/instance.h"

/* uopd_model_publish, with all that a load can be given. */
bool publish_file(uopd_session *session, const char *name, const char *path,
                  const struct uopd_publish_options *options, struct load_extras extras,
                  struct error *error);

struct instance *attach_by_name(uopd_session *session, const char *name, struct error *error);

#endif
