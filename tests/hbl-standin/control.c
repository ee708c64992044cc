/* The standin_* symbols, through which tests steer and inspect the stand-in. */
#include <pthread.h>
#include <stdio.h>

#include "standin.h"

enum { NAME_BYTES = 48, FIELDS = 96 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Per thread, so that tests which run in parallel do not meet. */
static _Thread_local struct {
    char function[NAME_BYTES];
    int error;
} next_failure;
static _Thread_local struct {
    char name[NAME_BYTES];
    uint64_t value;
} fields[FIELDS];

int enter(void) {
    return pthread_mutex_lock(&lock);
}

void leave(int *guard) {
    (void)guard;
    pthread_mutex_unlock(&lock);
}

int injected(const char *function) {
    if (strcmp(function, next_failure.function))
        return 0;
    next_failure.function[0] = '\0';
    return next_failure.error;
}

void record(const char *field, uint64_t value) {
    for (int i = 0; i < FIELDS; i++) {
        if (!fields[i].name[0] || !strcmp(fields[i].name, field)) {
            snprintf(fields[i].name, NAME_BYTES, "%s", field);
            fields[i].value = value;
            return;
        }
    }
    abort();
}

void misuse(struct device *device, const char *what) {
    device->misuses++;
    fprintf(stderr, "hbl stand-in: %s: %s\n", device->ibv.name, what);
}

EXPORT int standin_release(void) {
    return HBL_RELEASE;
}

EXPORT void standin_fail_next(const char *function, int error) {
    snprintf(next_failure.function, NAME_BYTES, "%s", function);
    next_failure.error = error;
}

EXPORT int standin_last_field(const char *field, uint64_t *value) {
    for (int i = 0; i < FIELDS && fields[i].name[0]; i++) {
        if (!strcmp(fields[i].name, field)) {
            *value = fields[i].value;
            return 0;
        }
    }
    return ENOENT;
}

EXPORT long standin_live_objects(unsigned device) {
    LOCKED();
    return device_at(device)->live_objects;
}

EXPORT long standin_data_path_calls(unsigned device) {
    LOCKED();
    return device_at(device)->data_path_calls;
}

EXPORT long standin_misuses(unsigned device) {
    LOCKED();
    return device_at(device)->misuses;
}

EXPORT void standin_set_capabilities(unsigned device, unsigned capabilities) {
    LOCKED();
    device_at(device)->capabilities = capabilities;
}

EXPORT void standin_set_ports_down(unsigned device, uint64_t ports_mask) {
    LOCKED();
    device_at(device)->ports_down = ports_mask;
}
