/* The plans that batches of copies get on a large GPU. That plans are right is for tests/fuzz to
 * show; these tests see that they wait no more than they must. */
#include "daemon/store/binding.h"
#include "tests/protocol/expect.h"

enum { BUFFERS = 4, PLACES = 100, SMALL = 64, LARGE = 16 << 20, MOST_CALLS = 8 };

static struct device device = {.info = {.workgroups = PLACES, .wave_size = 32, .memory = 1UL << 36},
                               .target = {.threads = GPU_THREADS}};
static struct store store = {.device = &device};
static struct limits limits;
static struct owner owner = {.store = &store, .limits = &limits};
static struct ids ids;
static struct buffer buffers[BUFFERS + 1];
static struct binding *binding;

static void create_buffers(void) {
    for (uint32_t id = 1; id <= BUFFERS; id++) {
        buffers[id] = (struct buffer){.object = {1, .owner = &owner},
                                      .block.address = (uint64_t)id << 32,
                                      .size = 4UL * LARGE};
        *ids_vacancy(&ids, ID_BUFFER, id, &(struct error){0}) = &buffers[id];
    }
}

static void release_batch(void) {
    object_release(binding);
}

TestSuite(planner, .init = create_buffers, .fini = release_batch);

#define AT(buffer, offset, size) ((struct uopd_view){buffer, 0, offset, size})
#define INPUT(number) ((struct uopd_view){0, number, 0, SMALL})
#define VIEWS(...)                                                                                 \
    (const struct uopd_view[]){__VA_ARGS__}, COUNT_OF(((const struct uopd_view[]){__VA_ARGS__}))

/* The views are each copy's target and source. */
static void create(const struct uopd_view *views, uint32_t count, uint32_t inputs) {
    struct uopd_call calls[MOST_CALLS];
    for (unsigned i = 0; i < MOST_CALLS; i++) calls[i] = (struct uopd_call){.view_count = 2};
    struct uopd_batch description = {calls,
                                     views,
                                     &(struct uopd_scalar){0},
                                     .call_count = count / 2,
                                     .view_count = count,
                                     .input_count = inputs};
    assert_success(binding = binding_of_description(&owner, &ids, &description, &error));
}

static void bind_to(const struct uopd_view *inputs, uint32_t count) {
    struct uopd_arguments arguments = {inputs, .input_count = count};
    assert_success(binding_bind(binding, &ids, &arguments, &error));
    assert_success(plan_prepare(binding_plan(binding), &error) == FINISHED);
}

static void plan_copies(const struct uopd_view *views, uint32_t count) {
    create(views, count, 0);
    bind_to(NULL, 0);
}

static const struct step *call(uint32_t number) {
    const struct step *step = binding_plan(binding)->steps;
    while (step->call != &binding->batch->calls[number]) step++;
    return step;
}

Test(planner, keeps_a_narrow_chain_on_one_place_with_no_waits) {
    plan_copies(VIEWS(AT(2, 0, SMALL), AT(1, 0, SMALL), AT(3, 0, SMALL), AT(2, 0, SMALL),
                      AT(4, 0, SMALL), AT(3, 0, SMALL)));
    for (uint32_t i = 0; i < 3; i++)
        cr_expect(call(i)->level == i + 1 && call(i)->place == 0 && !call(i)->wait.last);
}

Test(planner, lays_side_by_side_calls_that_only_read_the_same_bytes_or_write_next_to_each_other) {
    plan_copies(VIEWS(AT(2, 0, SMALL), AT(1, 0, SMALL), AT(2, SMALL, SMALL), AT(1, 0, SMALL)));
    cr_expect_neq(call(0)->place, call(1)->place);
    cr_expect(call(1)->level == 1 && !call(1)->wait.last);
}

Test(planner, orders_calls_that_share_a_single_written_byte) {
    plan_copies(VIEWS(AT(2, 0, SMALL), AT(1, 0, SMALL),                   /* then writes after */
                      AT(2, SMALL - 1, SMALL), AT(3, 0, SMALL),           /* a write, */
                      AT(3, SMALL - 1, SMALL), AT(4, 0, SMALL),           /* and after a read, */
                      AT(4, LARGE, SMALL), AT(3, 2 * SMALL - 2, SMALL))); /* and a read */
    for (uint32_t i = 0; i < 4; i++) cr_expect_eq(call(i)->level, i + 1);
}

Test(planner, moves_an_independent_call_ahead_of_one_that_must_wait) {
    plan_copies(VIEWS(AT(2, 0, SMALL), AT(1, 0, SMALL), AT(3, 0, SMALL), AT(2, 0, SMALL),
                      AT(4, 0, SMALL), AT(1, 0, SMALL)));
    cr_expect_lt(call(2), call(1));
}

Test(planner, spreads_a_large_call_and_has_its_reader_wait_for_all_its_places) {
    plan_copies(VIEWS(AT(2, 0, LARGE), AT(1, 0, LARGE), AT(3, 0, SMALL), AT(2, 0, SMALL)));
    cr_expect(call(0)->places > PLACES / 2 && call(0)->place + call(0)->places <= PLACES);
    cr_expect_eq(call(1)->wait.last, 1);
    cr_expect_eq(call(1)->wait.end_place - call(1)->wait.place, call(0)->places);
}

Test(planner, plans_again_when_inputs_come_to_alias_and_when_they_part) {
    create(VIEWS(INPUT(0), AT(1, 0, SMALL), AT(2, 0, SMALL), INPUT(1)), 2);
    bind_to(VIEWS(AT(3, 0, SMALL), AT(4, 0, SMALL)));
    cr_expect_eq(call(1)->level, 1);
    bind_to(VIEWS(AT(3, 0, SMALL), AT(3, 8, SMALL)));
    cr_expect_eq(call(1)->level, 2);
    bind_to(VIEWS(AT(4, 0, SMALL), AT(3, 0, SMALL)));
    cr_expect_eq(call(1)->level, 1);
    bind_to(VIEWS(AT(2, 8, SMALL), AT(3, 0, SMALL))); /* with a buffer that the batch names */
    cr_expect_eq(call(1)->level, 2);
}

Test(planner, refuses_inputs_that_are_too_small_or_make_a_copy_overlap) {
    create(VIEWS(INPUT(0), AT(1, 0, SMALL)), 1);
    struct uopd_view input = AT(2, 0, SMALL - 1);
    struct uopd_arguments arguments = {&input, .input_count = 1};
    expect_refusal(binding_bind(binding, &ids, &arguments, &error), "outside input 0 (63 bytes)");
    input = AT(1, 1, SMALL);
    expect_refusal(binding_bind(binding, &ids, &arguments, &error),
                   "its source and target overlap");
    bind_to(VIEWS(AT(1, SMALL, SMALL)));
}

/* Each block takes 64 KiB of the third buffer, and all of them the start of the second. */
static const char layer[] = "%0 = buffer f32 131072\n%1 = buffer f32 512\n"
                            "%2 = buffer f32 1638400\n%3 = const i32 100\n"
                            "%4 = block i32 %3 0\n%5 = thread i32 0 512\n%6 = const i32 512\n"
                            "%7 = mul i32 %4 %6\n%8 = add i32 %7 %5\n%9 = const i32 32\n"
                            "%10 = range i32 %9\n%11 = mul i32 %8 %9\n%12 = add i32 %11 %10\n"
                            "%13 = load f32 %2 %12\n%14 = load f32 %1 %5\n"
                            "%15 = mul f32 %13 %14\nstore %0 %8 %15\nend %10\n";

enum { CALLS = 5, SHARE = 64 << 10, WEIGHTS = PLACES * SHARE, RESULTS = 512 << 10 };

/* Plans a chain of calls, each of which multiplies the last one's result by its own weights. */
static void plan_layers(const struct uopd_view weights[CALLS]) {
    struct program program;
    struct bytes wire = {0};
    assert_success(program_parse(layer, strlen(layer), &program, &error));
    program_encode(&program, &wire);
    struct stored_program *stored;
    assert_success(stored = *ids_vacancy(&ids, ID_PROGRAM, 1, &error) = stored_program_create(
                       &owner, (struct cursor){wire.data, wire.size}, &error));
    struct uopd_call calls[CALLS];
    struct uopd_view views[3 * CALLS];
    for (size_t i = 0; i < CALLS; i++) {
        calls[i] = (struct uopd_call){.program = 1, .view_count = 3};
        views[3 * i] = AT(1, (i + 1) * RESULTS, RESULTS);
        views[3 * i + 1] = AT(1, i * RESULTS, RESULTS);
        views[3 * i + 2] = weights[i];
    }
    struct uopd_batch description = {calls, views, &(struct uopd_scalar){0}, .call_count = CALLS,
                                     .view_count = 3 * CALLS};
    assert_success(binding = binding_of_description(&owner, &ids, &description, &error));
    bind_to(NULL, 0);
    object_release(stored);
    program_free(&program);
    bytes_free(&wire);
}

Test(planner, has_a_wait_prefetch_the_next_weights_that_nothing_writes) {
    struct uopd_view weights[CALLS] = {[CALLS - 1] = AT(1, 0, WEIGHTS)}; /* a result */
    for (size_t i = 0; i + 1 < CALLS; i++) weights[i] = AT(2, i * WEIGHTS, WEIGHTS);
    plan_layers(weights);
    for (uint32_t i = 0; i < CALLS; i++) {
        const struct step *step = call(i);
        cr_expect_eq(step->prefetch_count, i ? CALLS - 1 - i : 0, "call %u", i);
        cr_expect(!i || step->offset == step[-1].offset + step[-1].cells);
        for (uint64_t j = 0; j < step->prefetch_count; j++)
            cr_expect(step->prefetches[j].address == (i + j) * WEIGHTS &&
                      step->prefetches[j].pitch == SHARE);
    }
}

Test(planner, prefetches_weights_again_only_once_others_have_filled_the_cache) {
    struct uopd_view weights[CALLS];
    for (size_t i = 0; i < CALLS; i++) weights[i] = AT(2, 0, WEIGHTS);
    weights[2] = AT(2, WEIGHTS, WEIGHTS), weights[3] = AT(2, 2UL * WEIGHTS, WEIGHTS);
    plan_layers(weights);
    cr_expect_eq(call(1)->prefetches[0].address, WEIGHTS, "its own are those of the call before");
    cr_expect_eq(call(4)->prefetch_count, 1);
}
