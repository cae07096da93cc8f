/* The engine alone: streams, plans and bindings, with no socket and no session. */
#include "daemon/exec/run.h"
#include "protocol/wire/program.h"
#include "tests/protocol/expect.h"

enum { STREAMS = 2, COUNT = 4 };

static const char doubling[] = "program doubling\n"
                               "%0 = buffer i32 4\n"
                               "%1 = buffer i32 4\n"
                               "%2 = const i32 4\n"
                               "%3 = block i32 %2 0\n"
                               "%4 = load i32 %1 %3\n"
                               "%5 = add i32 %4 %4\n"
                               "store %0 %3 %5\n";

static struct engine engine;
static const struct limits limits;
static struct owner owner = {.store = &engine.store, .limits = &limits};
static struct ids ids;
static uint32_t buffer_count;

static struct lane {
    struct stream stream;
    struct run run;
    int32_t result[COUNT];
    unsigned ended;
} lanes[STREAMS];

static void on_end(struct stream *stream, struct ticket ticket, const struct error *failure,
                   struct cursor result) {
    (void)ticket;
    struct lane *lane = CONTAINER_OF(stream, struct lane, stream);
    cr_assert_null(failure, "%s", failure->text);
    if (result.size) memcpy(lane->result, result.data, result.size);
    lane->ended++;
}

static void tick(void) {
    for (struct lane *lane = lanes; lane < lanes + STREAMS; lane++) stream_flush(&lane->stream);
    assert_success(engine_end_tick(&engine, &error));
    uv_run(uv_default_loop(), UV_RUN_NOWAIT);
    engine_begin_tick(&engine);
    for (struct lane *lane = lanes; lane < lanes + STREAMS; lane++) stream_retire(&lane->stream);
}

static void ignore_chore(struct resident *resident) {
    (void)resident;
}

static void open_engine(void) {
    struct engine_options options = {.device = "cpu", .tier = TIER_INTERPRET};
    assert_success(engine_open(&engine, &options, uv_default_loop(), &error));
    engine.resident.on_chore_done = ignore_chore;
    for (struct lane *lane = lanes; lane < lanes + STREAMS; lane++) {
        stream_open(&lane->stream, &engine, &owner);
        lane->stream.on_end = on_end;
    }
    struct program program;
    struct bytes wire = {0};
    assert_success(program_parse(doubling, strlen(doubling), &program, &error));
    program_encode(&program, &wire);
    assert_success(*ids_vacancy(&ids, ID_PROGRAM, 1, &error) = stored_program_create(
                       &owner, (struct cursor){wire.data, wire.size}, &error));
    program_free(&program);
    bytes_free(&wire);
}

static void close_engine(void) {
    while (engine.busy.first) tick();
    ids_clear(&ids);
    cr_expect(owner_is_clear(&owner));
    while (!engine_stop(&engine)) tick();
    engine_close(&engine);
}

TestSuite(engine, .init = open_engine, .fini = close_engine);

/* Its id is the new `buffer_count`. */
static struct buffer *buffer_from(int32_t first) {
    struct stream *stream = &lanes->stream;
    struct buffer *buffer = NULL;
    int32_t values[COUNT] = {first, first + 1, first + 2, first + 3};
    while (stream_create_buffer(stream, sizeof values, 0, &buffer, &(struct error){0}) == BLOCKED)
        tick();
    cr_assert(buffer && stream_write(stream, buffer->block.address, values, sizeof values, NULL));
    while (!stream_is_drained(stream)) tick();
    return *ids_vacancy(&ids, ID_BUFFER, ++buffer_count, &(struct error){0}) = buffer;
}

/* Doubles buffer `in` into `middle`, and that into `out`. */
static struct binding *quadrupling(uint32_t out, uint32_t middle, uint32_t in) {
    const uint64_t size = COUNT * sizeof(int32_t);
    struct uopd_call calls[] = {{1, 2, 0, 0}, {1, 2, 0, 0}};
    struct uopd_view views[] = {
        {middle, 0, 0, size}, {in, 0, 0, size}, {out, 0, 0, size}, {middle, 0, 0, size}};
    struct uopd_batch description = {calls, views, .call_count = 2, .view_count = 4};
    struct binding *binding;
    assert_success(binding = binding_of_description(&owner, &ids, &description, &error));
    return binding;
}

Test(engine, runs_one_plan_on_two_bindings_at_once_each_with_scratch_of_its_own) {
    enum { SCRATCH = 9, IN_SLOT = 1, OUT_SLOT = 2 };
    struct buffer *ins[] = {buffer_from(1), buffer_from(100)};
    struct buffer *outs[] = {buffer_from(0), buffer_from(0)};
    assert_success(*ids_vacancy(&ids, ID_BUFFER, SCRATCH, &error) =
                       buffer_create_scratch(&owner, ins[0]->size, &error));
    struct binding *bindings[STREAMS] = {quadrupling(3, SCRATCH, 1)};
    assert_success(bindings[1] = binding_create(&owner, bindings[0]->plan, &error));
    binding_fill(bindings[1], IN_SLOT, ins[1]);
    binding_fill(bindings[1], OUT_SLOT, outs[1]);
    uint64_t memory = owner.usage.memory;

    for (unsigned i = 0; i < STREAMS; i++) {
        assert_success(binding_bind(bindings[i], &ids, &(struct uopd_arguments){0}, &error));
        run_start(&lanes[i].run, &lanes[i].stream, bindings[i], true, NULL);
    }
    for (struct lane *lane = lanes; lane < lanes + STREAMS; lane++) {
        enum progress progress;
        while ((progress = run_advance(&lane->run, &(struct error){0})) == BLOCKED) tick();
        cr_assert_eq(progress, FINISHED);
        lane->stream.keeps_queue = true;
    }
    cr_expect(engine.busy.count == STREAMS && bindings[0]->scratch != bindings[1]->scratch);
    for (unsigned i = 0; i < STREAMS; i++) {
        cr_assert(stream_read(&lanes[i].stream, outs[i]->block.address, (uint32_t)outs[i]->size,
                              (struct ticket){.awaited = true}));
        object_release(bindings[i]);
        lanes[i].stream.keeps_queue = false;
    }
    while (engine.busy.first) tick();
    cr_expect_arr_eq(lanes[0].result, ((int32_t[]){4, 8, 12, 16}), sizeof lanes->result);
    cr_expect_arr_eq(lanes[1].result, ((int32_t[]){400, 404, 408, 412}), sizeof lanes->result);
    cr_expect_eq(owner.usage.memory, memory, "scratch outlasted its runs");
}

Test(engine, refuses_every_write_to_a_sealed_buffer_even_by_a_batch_made_before) {
    const struct uopd_arguments none = {0};
    struct buffer *in = buffer_from(1), *middle = buffer_from(0);
    buffer_from(0);
    struct binding *binding = quadrupling(3, 2, 1);
    buffer_seal(in);
    assert_success(binding_bind(binding, &ids, &none, &error));
    buffer_seal(middle);
    expect_refusal(binding_bind(binding, &ids, &none, &error),
                   "call 0 (doubling): it writes to buffer 2, which is sealed");
    expect_refusal(buffer_of_view(&ids, &(struct uopd_view){1, 0, 0, 4}, USE_WRITE, &error),
                   "buffer 1 is sealed");
    object_release(binding);
}

Test(engine, refuses_scratch_larger_than_the_device) {
    expect_refusal(buffer_create_scratch(&owner, 1UL << 50, &error), "MiB of scratch were asked");
}
