/* What `uopd serve --without` turns off, so that its worth can be measured. */
#ifndef UOPD_TECHNIQUES_H
#define UOPD_TECHNIQUES_H

#define TECHNIQUES(X)                                                                              \
    X(narrow)   /* keeping small items on one workgroup */                                         \
    X(overlap)  /* waiting only for what an item depends on */                                     \
    X(prefetch) /* fetching weights during waits */                                                \
    X(native)   /* the native tier */                                                              \
    X(checks)   /* run-time checks in compiled code; unsafe */

#define TECHNIQUE_FIELD(name) _Bool name;
struct without {
    TECHNIQUES(TECHNIQUE_FIELD)
};

#endif
