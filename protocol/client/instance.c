#include "protocol/client/instance.h"

#include <stdlib.h>
#include <string.h>

#include "protocol/base/files.h"
#include "protocol/base/text.h"

/* From one of the file's views to the session's, for an instance that is not attached. */
static struct uopd_view place_view(const struct instance *instance, struct uopd_view view) {
    const struct uopd_view *home = &instance->buffers[view.buffer - 1].view;
    return (struct uopd_view){home->buffer, 0, home->offset + view.offset, view.size};
}

struct uopd_view instance_place(const struct instance *instance, const struct file_ports *arrays,
                                uint32_t first, uint32_t index) {
    struct uopd_view view = arrays->views[index];
    if (!view.buffer) return view; /* an integer input's */
    return instance->attachment ? attached_view(instance->attachment, first + index, 0, view.size)
                                : place_view(instance, view);
}

uint64_t instance_batch(const struct instance *instance, const struct file_entry *entry) {
    uint32_t index = (uint32_t)(entry - instance->file.entries);
    return instance->attachment ? attached_entry(instance->attachment, index)
                                : instance->batches[index];
}

/* ---- Objects in the session ---- */

static bool create_buffer(struct instance *instance, uint32_t index, const struct uopd_view *lent,
                          struct error *error) {
    struct instance_buffer *buffer = &instance->buffers[index];
    bool is_scratch = instance->file.buffers[index].kind == BUFFER_SCRATCH;
    struct wire_object wire = {.size = instance->file.buffers[index].array.size};
    if (lent && (lent->buffer || !is_scratch)) {
        buffer->view = *lent;
        buffer->borrowed = true;
        return lent->size == wire.size ||
               fail(error, UOPD_INVALID, "it takes %lu bytes, but its view has %lu", wire.size,
                    lent->size);
    }
    const struct file_buffer *listed = &instance->file.buffers[index];
    if (listed->lines &&
        !weights_hold(&instance->file, &instance->weights, listed, &(struct uopd_port){0}))
        return true; /* zeros in pages take memory only as they are reached */
    struct creation creation = {OBJECT_BUFFER,
                                is_scratch ? REQUEST_SCRATCH_CREATE : REQUEST_BUFFER_CREATE, &wire,
                                .head_size = sizeof wire};
    buffer->view.size = wire.size;
    return session_create(instance->session, creation, &buffer->view.buffer, error);
}

static bool create_batch(struct instance *instance, uint32_t index, struct error *error) {
    struct uopd_batch batch = entry_batch(&instance->file.entries[index]);
    struct uopd_call *calls = calloc(batch.call_count + 1, sizeof *calls);
    struct uopd_view *views = calloc(batch.view_count + 1, sizeof *views);
    bool ok = (calls && views) || fail_memory(error);
    for (uint32_t i = 0; ok && i < batch.call_count; i++) {
        calls[i] = batch.calls[i];
        if (calls[i].program) calls[i].program = instance->programs[calls[i].program - 1];
    }
    for (uint32_t i = 0; ok && i < batch.view_count; i++)
        views[i] = place_view(instance, batch.views[i]);
    batch.calls = calls, batch.views = views;
    ok = ok &&
         succeeded(uopd_batch_create(instance->session, &batch, &instance->batches[index]), error);
    free(calls);
    free(views);
    return ok;
}

static bool create_objects(struct instance *instance, const struct uopd_view *lent,
                           struct error *error) {
    const struct batch_file *file = &instance->file;
    for (uint32_t i = 0; i < file->program_count; i++) {
        const char *text = file->programs[i].text.data;
        if (!succeeded(uopd_program_create(instance->session, text, &instance->programs[i]), error))
            return fail_at(error, "programs: %s", file->programs[i].name);
    }
    for (uint32_t i = 0; i < file->buffer_count; i++)
        if (!create_buffer(instance, i, lent && i < file->listed_buffer_count ? &lent[i] : NULL,
                           error))
            return fail_at(error, "buffer \"%s\"", file->buffers[i].array.name);
    for (uint32_t i = 0; i < file->entry_count; i++)
        if (!create_batch(instance, i, error))
            return file->entry_count == 1
                       ? fail_at(error, "calls")
                       : fail_at(error, "entry \"%s\": calls", file->entries[i].name);
    return true;
}

/* ---- Contents ---- */

/* One pass over some of the buffers. */
struct pass {
    enum { LOADING, CHECKING, RESTORING } purpose; /* the last two expect the bytes of the first */
    load_progress *on_progress;
    char *staging;
    uint64_t done, total;
};

static bool fail_overwritten(struct error *error) {
    return fail(error, UOPD_INVALID,
                "the file was overwritten after it was opened; load the model again, and replace "
                "such a file by renaming another over it");
}

/* A buffer gets its bytes in the weights, or if it has none there, zeros. */
static bool pass_buffer(struct instance *instance, uint32_t index, struct pass *pass,
                        struct error *error) {
    struct instance_buffer *buffer = &instance->buffers[index];
    struct uopd_view piece = buffer->view;
    struct uopd_port tensor;
    uint64_t start = 0, checksum = 0;
    bool held =
        weights_hold(&instance->file, &instance->weights, &instance->file.buffers[index], &tensor);
    if (!held && pass->purpose != RESTORING) return true;
    if (!held) memset(pass->staging, 0, MIN(tensor.size, MODEL_STAGING_SIZE));
    if (held && tensor.size && !safetensors_find(&instance->weights, &tensor, &start, error))
        return false;
    for (; piece.offset < tensor.size; piece.offset += piece.size) {
        piece.size = MIN(tensor.size - piece.offset, MODEL_STAGING_SIZE);
        if (held && !safetensors_read(&instance->weights, start + piece.offset, pass->staging,
                                      piece.size, error))
            return safetensors_has_changed(&instance->weights) && fail_overwritten(error);
        if (held) checksum = checksum_bytes(checksum, pass->staging, piece.size);
        if (pass->purpose != CHECKING &&
            !succeeded(uopd_write(instance->session, &piece, pass->staging), error))
            return false;
        pass->done += piece.size;
        if (pass->on_progress) pass->on_progress(MIN(pass->done, pass->total), pass->total);
    }
    if (pass->purpose == LOADING) buffer->from_weights = true, buffer->checksum = checksum;
    return checksum == buffer->checksum || fail_overwritten(error);
}

static bool pass_buffers(struct instance *instance, struct pass pass, struct error *error) {
    const struct batch_file *file = &instance->file;
    bool ok = (pass.staging = malloc(MODEL_STAGING_SIZE)) || fail_memory(error);
    for (uint32_t i = 0; ok && i < file->buffer_count; i++)
        if (pass.purpose == LOADING || file->buffers[i].is_state || instance->buffers[i].written)
            ok = pass_buffer(instance, i, &pass, error);
    if (ok && pass.purpose == LOADING && safetensors_has_changed(&instance->weights))
        ok = fail_overwritten(error);
    if (!ok && pass.staging && file->weights)
        error_locate(error, "weights %s", instance->weights.name);
    free(pass.staging);
    return ok;
}

static bool load_weights(struct instance *instance, struct load_extras extras,
                         struct error *error) {
    const struct batch_file *file = &instance->file;
    struct pass pass = {LOADING, extras.on_progress,
                        .total = batch_file_size_of(file, BUFFER_STORED)};
    for (uint32_t i = 0; i < file->buffer_count; i++)
        if (file->buffers[i].kind == BUFFER_EXTERNAL && !extras.only_saves &&
            !external_load(instance->session, instance->buffers[i].view, extras, error))
            return fail_at(error, "buffer \"%s\"", file->buffers[i].array.name);
    return pass_buffers(instance, pass, error) &&
           succeeded(uopd_synchronize(instance->session), error);
}

/* The weights are checked first, so that a reset which is refused changes nothing. */
static bool restore(struct instance *instance, struct error *error) {
    if (!pass_buffers(instance, (struct pass){.purpose = CHECKING}, error)) return false;
    instance->tears++; /* should it fail half way */
    return pass_buffers(instance, (struct pass){.purpose = RESTORING}, error);
}

bool instance_reset(struct instance *instance, bool stays, struct error *error) {
    struct wire_reset wire = {instance->attachment, stays};
    if (instance->is_lent)
        return fail(error, UOPD_INVALID,
                    "only a model that was loaded or attached has a state to go back to; "
                    "save this one, and load it");
    if (instance->abandoned) uopd_synchronize(instance->session); /* however that run ends */
    bool ok = instance->attachment ? session_ask(instance->session, REQUEST_MODEL_RESET,
                                                 FRAME_ANSWER, BODY_OF(wire), NULL, error)
                                   : restore(instance, error);
    if (!ok || !succeeded(uopd_synchronize(instance->session), error)) return false;
    instance->abandoned = 0;
    for (uint32_t i = 0; i < instance->file.buffer_count; i++)
        instance->buffers[i].mended_at = instance->tears;
    return true;
}

/* ---- Making and freeing ---- */

/* Files that cannot be retargeted do not say how many workgroups they were made for. */
static void compare_devices(struct instance *instance) {
    const struct uopd_device *meant = &instance->file.made_for;
    const struct uopd_device *actual = uopd_device(instance->session);
    if (!meant->wave_size || (meant->wave_size == actual->wave_size &&
                              (!meant->workgroups || meant->workgroups == actual->workgroups) &&
                              strcmp(meant->architecture, actual->architecture) == 0))
        return;
    snprintf(instance->warning, sizeof instance->warning,
             "it was made for %s, and may be slower on %s; for full speed, %s",
             describe_device(meant).text, describe_device(actual).text,
             meant->workgroups ? "run python -m uopd.retarget OLD.json NEW.json"
                               : "freeze it here");
    text_make_printable(instance->warning);
}

static void free_instance(struct instance *instance);

static struct instance *keep_if(bool ok, struct instance *instance) {
    if (ok) return instance;
    free_instance(instance);
    return NULL;
}

static struct instance *create(uopd_session *session, struct batch_file *file,
                               struct error *error) {
    if (!session) return error_set(error, UOPD_DISCONNECTED, "the session is closed"), NULL;
    struct instance *instance = calloc(1, sizeof *instance);
    if (!instance) return (void)fail_memory(error), NULL;
    session->holders++;
    instance->session = session;
    instance->holders = 1;
    instance->weights.descriptor = -1;
    instance->file = *file;
    *file = (struct batch_file){0};
    file = &instance->file;
    instance->buffers = calloc(file->buffer_count + 1, sizeof *instance->buffers);
    instance->programs = calloc(file->program_count + 1, sizeof *instance->programs);
    instance->batches = calloc(file->entry_count + 1, sizeof *instance->batches);
    instance->entry_names = calloc(file->entry_count + 1, sizeof *instance->entry_names);
    bool ok = instance->buffers && instance->programs && instance->batches && instance->entry_names;
    for (uint32_t i = 0; ok && i < file->entry_count; i++)
        instance->entry_names[i] = file->entries[i].name;
    compare_devices(instance);
    return keep_if(ok || fail_memory(error), instance);
}

struct instance *instance_load(uopd_session *session, struct batch_file *file,
                               struct safetensors *weights, struct load_extras extras,
                               struct error *error) {
    struct instance *instance = create(session, file, error);
    if (!instance) return NULL;
    instance->weights = *weights;
    *weights = (struct safetensors){.descriptor = -1};
    return keep_if(create_objects(instance, NULL, error) && load_weights(instance, extras, error),
                   instance);
}

struct instance *instance_of_path(uopd_session *session, const char *path,
                                  load_progress *on_progress, struct error *error) {
    struct batch_file file;
    struct safetensors weights = {.descriptor = -1};
    struct load_extras extras = {.on_progress = on_progress};
    struct instance *instance = NULL;
    if (batch_file_read(path, &file, error) && weights_open(&file, path, &weights, error) &&
        !(instance = instance_load(session, &file, &weights, extras, error)))
        error_locate(error, "%s", file_label(path));
    safetensors_close(&weights);
    batch_file_free(&file);
    return instance;
}

struct instance *instance_borrow(uopd_session *session, struct batch_file *file,
                                 const struct uopd_view *lent, struct error *error) {
    struct instance *instance = create(session, file, error);
    if (!instance) return NULL;
    instance->is_lent = true;
    return keep_if(create_objects(instance, lent, error), instance);
}

struct instance *instance_of_attachment(uopd_session *session, struct batch_file *file,
                                        uint32_t attachment, struct error *error) {
    struct instance *instance = create(session, file, error);
    if (!instance) return session_destroy(session, OBJECT_ATTACHMENT, attachment), NULL;
    instance->attachment = attachment;
    return instance;
}

void instance_let_go(struct instance *instance) {
    if (instance && !--instance->holders) free_instance(instance);
}

/* A failure here means that the session has ended, and so has freed everything itself. */
static void free_instance(struct instance *instance) {
    uopd_session *session = instance->session;
    if (instance->attachment) session_destroy(session, OBJECT_ATTACHMENT, instance->attachment);
    for (uint32_t i = 0; instance->batches && i < instance->file.entry_count; i++)
        if (instance->batches[i]) uopd_batch_destroy(session, instance->batches[i]);
    for (uint32_t i = 0; instance->programs && i < instance->file.program_count; i++)
        if (instance->programs[i]) uopd_program_destroy(session, instance->programs[i]);
    for (uint32_t i = 0; instance->buffers && i < instance->file.buffer_count; i++)
        if (instance->buffers[i].view.buffer && !instance->buffers[i].borrowed)
            uopd_buffer_destroy(session, instance->buffers[i].view.buffer);
    free(instance->entry_names);
    free(instance->batches);
    free(instance->programs);
    free(instance->buffers);
    safetensors_close(&instance->weights);
    batch_file_free(&instance->file);
    session_let_go(session);
    free(instance);
}
