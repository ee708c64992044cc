#include <stdint.h>

/* The contexts that the inline functions must tell apart. calls.rs counts through them. */
enum age { CURRENT, OLD_KERNEL, UP_TO_CQ_EX, JUST_SHORT_OF_CQ_EX, EMPTY_SLOTS, NOT_EXTENDED };

/* Adds a result to the journal of calls. */
void note(const char *name, uint64_t value);
