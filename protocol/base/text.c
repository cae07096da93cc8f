#include "protocol/base/text.h"

#include <stdio.h>

#include "protocol/base/bytes.h"

static const uint32_t controls[][2] = {
    {0x01, 0x1f},     {0x7f, 0x9f},     {0x61c, 0x61c},
    {0x200e, 0x200f}, {0x2028, 0x202e}, {0x2066, 0x2069},
};

size_t text_control(const char *text, uint32_t *character) {
    const uint8_t *byte = (const uint8_t *)text;
    size_t length = *byte < 0x80 ? 1 : *byte >> 5 == 6 ? 2 : *byte >> 4 == 14 ? 3 : 0;
    *character = length == 1 ? *byte : *byte & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if (byte[i] >> 6 != 2) return 0;
        *character = *character << 6 | (byte[i] & 0x3fU);
    }
    for (size_t i = 0; i < COUNT_OF(controls); i++)
        if (*character >= controls[i][0] && *character <= controls[i][1]) return length;
    return 0;
}

void text_make_printable(char *text) {
    char *end = text;
    for (uint32_t character; *text; end++) {
        size_t length = text_control(text, &character);
        *end = length ? '?' : *text;
        text += MAX(length, 1);
    }
    *end = '\0';
}

struct shown text_shown(const char *text) {
    struct shown shown;
    snprintf(shown.text, sizeof shown.text, "%s", text);
    text_make_printable(shown.text);
    return shown;
}
