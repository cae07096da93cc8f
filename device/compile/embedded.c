/* The device source, as strings. device.mk joins the files, without their includes. */
#include "device/compile/toolchain.h"

#define EMBED(name)                                                                                \
    __asm__(".pushsection .rodata\n.global embedded_" #name "\n.hidden embedded_" #name "\n"       \
            "embedded_" #name ": .incbin \"" EMBEDDED_FOLDER "/" #name                             \
            ".txt\"\n.byte 0\n.popsection")

EMBED(base);
EMBED(block);
EMBED(worker);
EMBED(target_cpu);
EMBED(target_cuda);
EMBED(target_hip);
