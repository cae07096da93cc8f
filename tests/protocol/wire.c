#include "protocol/wire/wire.h"
#include "tests/protocol/expect.h"

static struct bytes encode_with(uint32_t views_taken) {
    struct uopd_call call = {.program = 9, .view_count = views_taken, .scalar_count = 1};
    struct uopd_view views[] = {{1, 0, 8, 16}, {0, 1, 0, 4}};
    struct uopd_scalar scalar = {-5, 0};
    struct bytes wire = {0};
    batch_encode(&(struct uopd_batch){&call, views, &scalar, NULL, 1, 2, 1, 0, 2, 3}, &wire);
    return wire;
}

Test(wire, a_batch_decodes_to_what_was_encoded) {
    struct bytes wire = encode_with(2);
    struct uopd_batch batch;
    assert_success(batch_decode((struct cursor){wire.data, wire.size}, &batch, &error));
    cr_expect(batch.call_count == 1 && batch.calls[0].program == 9);
    cr_expect(batch.views[0].offset == 8 && batch.views[1].input == 1);
    cr_expect(batch.scalars[0].value == -5);
    cr_expect(batch.input_count == 2 && batch.variable_count == 3);
    bytes_free(&wire);
}

Test(wire, a_batch_of_any_other_length_is_refused) {
    struct bytes wire = encode_with(2);
    struct uopd_batch batch;
    size_t right = wire.size;
    bytes_append(&wire, &(uint64_t){0}, sizeof(uint64_t));
    for (size_t size = 0; size <= wire.size; size++)
        if (size != right)
            expect_refusal(batch_decode((struct cursor){wire.data, size}, &batch, &error), "batch");
    bytes_free(&wire);
}

Test(wire, calls_must_take_exactly_the_views_that_came) {
    struct bytes wire = encode_with(UINT32_MAX);
    struct uopd_batch batch;
    expect_refusal(batch_decode((struct cursor){wire.data, wire.size}, &batch, &error),
                   "the calls take 4294967295 views");
    bytes_free(&wire);
}

Test(wire, frames_are_padded_to_eight_bytes) {
    cr_expect_eq(frame_length(&(struct frame){.size = 0}), 16);
    cr_expect_eq(frame_length(&(struct frame){.size = 9}), 32);
    cr_expect_eq(frame_length(&(struct frame){.size = UINT32_MAX}), 16 + (1ull << 32));
}

Test(wire, a_cursor_is_not_fooled_by_a_count_that_wraps) {
    struct cursor cursor = TEXT("12345678");
    cr_expect_null(cursor_take(&cursor, SIZE_MAX / 8 + 2, 8));
    cr_expect_eq(cursor.size, 8);
}

Test(wire, an_error_gains_places_and_loses_control_characters) {
    struct error error;
    error_set(&error, UOPD_FAULT, "bad %s", "\033[2J\n");
    error_locate(&error, "uop %d", 3);
    cr_expect_str_eq(error.text, "uop 3: bad ?[2J?");
    cr_expect_eq(error.status, UOPD_FAULT);
}
