/* Counts the bytes that PyTorch's CPU allocator holds, from outside PyTorch.
 *
 * Preload it, on Linux with glibc. With METER_CAP set to a number of bytes, an allocation
 * past that fails, as on a full device. meter.py builds it and reads it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

extern void *__libc_memalign(size_t, size_t), *__libc_malloc(size_t);
extern void __libc_free(void *);

/* PyTorch aligns every block to this, so other addresses need no lookup. */
#define ALIGNMENT 64
#define BUCKET_BITS 16

typedef struct Block {
  void *address;
  size_t size;
  struct Block *next;
} Block;

static Block *buckets[1 << BUCKET_BITS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static size_t held, peak, cap;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static Block **bucket_of(void *address) {
  return &buckets[((uintptr_t)address * 0x9E3779B97F4A7C15u) >> (64 - BUCKET_BITS)];
}

/* dladdr is slow, and MKL and oneDNN allocate often, so both answers are remembered. */
static int is_in_c10(void *caller) {
  static __thread void *known, *others[251];
  void **other = &others[(uintptr_t)caller % 251];
  Dl_info info;
  if (caller != known && caller != *other) {
    int found = dladdr(caller, &info) && strstr(info.dli_fname, "libc10.");
    *(found ? &known : other) = caller;
  }
  return caller == known;
}

int posix_memalign(void **result, size_t alignment, size_t size) {
  int counted = is_in_c10(__builtin_return_address(0));
  if (counted && cap && held + size > cap) return ENOMEM;
  if (!(*result = __libc_memalign(alignment, size))) return ENOMEM;
  if (counted) {
    Block *block = __libc_malloc(sizeof *block);
    lock();
    *block = (Block){*result, size, *bucket_of(*result)};
    *bucket_of(*result) = block;
    if ((held += size) > peak) peak = held;
    unlock();
  }
  return 0;
}

void free(void *address) {
  if (address && (uintptr_t)address % ALIGNMENT == 0) {
    lock();
    for (Block **link = bucket_of(address), *block; (block = *link); link = &block->next) {
      if (block->address == address) {
        held -= block->size;
        *link = block->next;
        __libc_free(block);
        break;
      }
    }
    unlock();
  }
  __libc_free(address);
}

/* The most that was held since the last call. */
size_t meter_take_peak(void) {
  size_t last = peak;
  peak = held;
  return last;
}

void meter_resize(size_t size) { cap = size; }

__attribute__((constructor)) static void start(void) {
  const char *text = getenv("METER_CAP");
  cap = text ? strtoull(text, NULL, 10) : 0;
  pthread_atfork(lock, unlock, unlock);
}
