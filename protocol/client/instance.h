/* An instance: a batch file whose buffers, programs and entries exist in a session. It is loaded
 * from files, made over memory that the session lends it, or attached to a resident model. */
#ifndef UOPD_INSTANCE_H
#define UOPD_INSTANCE_H

#include "protocol/client/client.h"
#include "protocol/client/external.h"
#include "protocol/format/document.h"
#include "protocol/format/weights.h"

enum { MODEL_STAGING_SIZE = 4 << 20 }; /* how much of the weights is on the host at once */

struct instance_buffer {
    struct uopd_view view;
    bool borrowed;
    bool from_weights;
    uint64_t checksum;          /* of its bytes in the weights, as they were loaded */
    _Atomic bool written;       /* by name, since it was loaded */
    _Atomic uint64_t mended_at; /* the instance's `tears`, when all of it was last written */
};

/* Only what is atomic changes once it is made, so threads share it freely. */
struct instance {
    uopd_session *session;
    _Atomic unsigned holders;
    struct batch_file file;
    struct safetensors weights; /* if it was loaded; they stay open, for a reset */
    struct instance_buffer *buffers;
    uint32_t *programs, *batches;
    uint32_t attachment; /* 0 unless it is attached */
    bool is_lent;
    const char **entry_names;
    char warning[384];

    _Atomic uint64_t tears;     /* how often a run that changes state has failed part of the way */
    _Atomic uint64_t abandoned; /* the serial of such a run whose end no one awaited, or 0 */
};

/* Each of these three takes over `file`, whose arrays stay where they are until the instance is
 * freed, and returns NULL on failure. The first takes over the weights too. */
struct instance *instance_load(uopd_session *session, struct batch_file *file,
                               struct safetensors *weights, struct load_extras extras,
                               struct error *error);
/* `lent` has a view for each listed buffer. */
struct instance *instance_borrow(uopd_session *session, struct batch_file *file,
                                 const struct uopd_view *lent, struct error *error);
/* Takes over the attachment. */
struct instance *instance_of_attachment(uopd_session *session, struct batch_file *file,
                                        uint32_t attachment, struct error *error);

/* Reads the batch file at `path`, and loads it. Its errors name the file. */
struct instance *instance_of_path(uopd_session *session, const char *path,
                                  load_progress *on_progress, struct error *error);

/* Frees it, if the caller was its last holder. It may be NULL. */
void instance_let_go(struct instance *instance);

/* Where in the session the `index`th of some arrays lies: those of the state, or an entry's ports.
 * `first` is their place in the list of all arrays. */
struct uopd_view instance_place(const struct instance *instance, const struct file_ports *arrays,
                                uint32_t first, uint32_t index);

/* What a wire_replay calls the entry. */
uint64_t instance_batch(const struct instance *instance, const struct file_entry *entry);

/* Makes its state what it was at first, and waits. An attachment moves to the newest model that it
 * can, unless it `stays`. */
bool instance_reset(struct instance *instance, bool stays, struct error *error);

#endif
