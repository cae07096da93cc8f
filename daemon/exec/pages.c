#include "daemon/exec/pages.h"

#include <string.h>

enum { COPIES_AT_ONCE = 256 };

/* In a view. Each line has one or more whole runs, and perhaps a short one at its end. */
enum { MOST_RUNS = 2 * WIRE_MAX_DATA / (POOL_LEAST_WIDTH * PAGE_POSITIONS) + 2 };

/* The bytes that a line has in one page. */
static uint64_t run_size(const struct model_part *part) {
    return part->pitch / part->lines;
}

static uint64_t line_size(const struct model_part *part) {
    return part->size / part->lines;
}

/* Where an attachment's nth page is. */
static uint64_t page_address(const struct attachment *attachment, const struct model_part *part,
                             uint32_t page) {
    return part->pool->block.address + attachment->lease.pages[page] * part->pitch;
}

/* ---- Growing ---- */

/* Gives the next copy that fills a new page: from the origin's, from the model's array, or zeros.
 */
static struct copy next_filling(struct attachment *attachment) {
    const struct model *model = attachment->model;
    const struct attachment *origin = attachment->origin;
    struct lease *lease = &attachment->lease;
    const struct model_part *part = &model->parts[model->pool.paged[lease->next_part]];
    struct copy copy = {page_address(attachment, part, lease->filled), 0, part->pitch};
    if (origin && lease->filled < origin->lease.filled) {
        copy.source = page_address(origin, part, lease->filled);
    } else if (part->initial) {
        uint64_t start = lease->filled * run_size(part);
        copy.target += lease->next_line * run_size(part);
        copy.source = part->initial->block.address + lease->next_line * line_size(part) + start;
        copy.size = MIN(run_size(part), line_size(part) - start);
        if (++lease->next_line < part->lines) return copy;
    }
    lease->next_line = 0;
    if (++lease->next_part == model->pool.paged_count) lease->next_part = 0, lease->filled++;
    return copy;
}

static bool fill(struct stream *stream, struct attachment *attachment) {
    const struct lease *lease = &attachment->lease;
    while (lease->filled < lease->page_count) {
        struct copy copies[COPIES_AT_ONCE];
        uint32_t count = 0;
        if (!stream_reserve(stream, COPIES_AT_ONCE * COPY_CELLS)) return false;
        while (count < COPIES_AT_ONCE && lease->filled < lease->page_count)
            copies[count++] = next_filling(attachment);
        channel_copy_together(&stream->queue->channel, &stream->engine->device, copies, count);
        stream_push(stream, (struct operation){0});
    }
    return true;
}

enum progress pages_grow(struct stream *stream, struct attachment *attachment, uint32_t count,
                         uint64_t table, struct error *error) {
    struct numbers *pages = &attachment->model->pool.pages;
    struct lease *lease = &attachment->lease;
    if (count > lease->page_count + pages->free_count) /* some may be waiting for the device */
        return !stream_is_drained(stream)
                   ? BLOCKED
                   : fail(error, UOPD_NO_MEMORY,
                          "the pool of model \"%s\" is full: %u of its %u pages are free, and "
                          "this needs %u more; a client must reset or leave",
                          attachment->model->name, pages->free_count, numbers_capacity(pages),
                          count - lease->page_count);
    while (lease->page_count < count) lease->pages[lease->page_count++] = numbers_take(pages);
    if (lease->listed == lease->page_count) return FINISHED;
    uint32_t size = (lease->page_count - lease->listed) * (uint32_t)sizeof *lease->pages;
    if (!fill(stream, attachment) ||
        !stream_write(stream, table + lease->listed * sizeof *lease->pages,
                      lease->pages + lease->listed, size, NULL))
        return BLOCKED;
    lease->listed = lease->page_count;
    return FINISHED;
}

/* ---- Reading and writing ---- */

/* Bytes of a view that lie side by side in a page. */
struct run_of_bytes {
    uint32_t start, size; /* in the view */
    uint32_t page;
    uint64_t offset; /* in that */
};

/* Starts from {0}. Returns false after the last. */
static bool next_run(const struct paged_view *view, struct run_of_bytes *run) {
    const struct model_part *part = view->part;
    run->start += run->size;
    uint64_t at = view->offset + run->start, in_line = at % line_size(part);
    uint64_t in_run = in_line % run_size(part);
    uint64_t rest = MIN(run_size(part) - in_run, line_size(part) - in_line);
    run->size = (uint32_t)MIN(rest, view->size - run->start);
    run->page = (uint32_t)(in_line / run_size(part));
    run->offset = at / line_size(part) * run_size(part) + in_run;
    return run->size;
}

/* Where it is, or 0 if its page is not there yet. */
static uint64_t run_address(const struct paged_view *view, const struct run_of_bytes *run) {
    if (run->page >= view->attachment->lease.filled) return 0;
    return page_address(view->attachment, view->part, run->page) + run->offset;
}

uint64_t pages_reach_of_write(const struct paged_view *view, const char *data) {
    uint64_t pages = 0;
    for (struct run_of_bytes run = {0}; next_run(view, &run);)
        if (view->part->initial || !are_zeros(data + run.start, run.size))
            pages = MAX(pages, run.page + 1UL);
    return pages * PAGE_POSITIONS;
}

/* Writes `data` to the view, or if that is NULL reads it. */
static bool transfer(struct stream *stream, const struct paged_view *view, const char *data,
                     struct ticket ticket) {
    struct operation operation = {.ticket = ticket, .concludes = true};
    if (!stream_reserve(stream, MOST_RUNS * COPY_CELLS) ||
        !channel_stage(&stream->queue->channel, view->size, &operation.offset))
        return false;
    struct channel *channel = &stream->queue->channel;
    const struct buffer *initial = view->part->initial;
    struct copy copies[MOST_RUNS];
    uint32_t count = 0;
    for (struct run_of_bytes run = {0}; next_run(view, &run);) {
        uint64_t staged = staging_address(channel, operation.offset) + run.start;
        uint64_t paged = run_address(view, &run);
        uint64_t unpaged = initial ? initial->block.address + view->offset + run.start : 0;
        if (!data) copies[count++] = (struct copy){staged, paged ? paged : unpaged, run.size};
        if (data && paged) copies[count++] = (struct copy){paged, staged, run.size};
    }
    if (data) memcpy(channel->memory->staging + operation.offset, data, view->size);
    operation.size = data ? 0 : view->size;
    channel_copy_together(channel, &stream->engine->device, copies, count);
    stream_push(stream, operation);
    return true;
}

bool pages_read(struct stream *stream, const struct paged_view *view, struct ticket ticket) {
    return transfer(stream, view, NULL, ticket);
}

bool pages_write(struct stream *stream, const struct paged_view *view, const char *data,
                 struct ticket ticket) {
    return transfer(stream, view, data, ticket);
}
