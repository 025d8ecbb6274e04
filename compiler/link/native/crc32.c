/* CRC-32 as zlib computes it, at several bytes a cycle. The state here is the checksum's complement. */
#include <pthread.h>
#include <string.h>

#include "runtime.h"

enum { LANES = 4, STRIDE = 8 * LANES };

/* What a byte adds to the state: at once, and from each place in a word to the same lane's next word. */
static uint32_t next[256], ahead[8][256];

static void fill_tables(void) {
  for (uint32_t byte = 0; byte < 256; byte++) {
    next[byte] = byte;
    for (int bit = 0; bit < 8; bit++) next[byte] = next[byte] >> 1 ^ (next[byte] & 1 ? 0xedb88320 : 0);
  }
  for (int byte = 0; byte < 256; byte++) {
    uint32_t state = next[byte];
    for (int place = STRIDE - 1; place >= 0; place--) {
      if (place < 8) ahead[place][byte] = state;
      state = state >> 8 ^ next[state & 255];
    }
  }
}

static uint32_t by_bytes(uint32_t state, const uint8_t *data, size_t bytes) {
  while (bytes--) state = state >> 8 ^ next[(state ^ *data++) & 255];
  return state;
}

/* Neighbouring words go to different lanes, so that their look-ups overlap. The last row of words joins them. */
static uint32_t by_lanes(uint32_t state, const uint8_t *data, size_t bytes) {
  if (bytes < STRIDE) return by_bytes(state, data, bytes);
  uint32_t lanes[LANES] = {state};
  for (; bytes >= 2 * STRIDE; data += STRIDE, bytes -= STRIDE) {
#pragma GCC unroll 4
    for (int lane = 0; lane < LANES; lane++) {
      uint64_t word;
      memcpy(&word, data + 8 * lane, 8);
      word ^= lanes[lane];
      lanes[lane] = 0;
#pragma GCC unroll 8
      for (int place = 0; place < 8; place++) lanes[lane] ^= ahead[place][word >> 8 * place & 255];
    }
  }
  state = 0;
  for (int lane = 0; lane < LANES; lane++) state = by_bytes(state ^ lanes[lane], data + 8 * lane, 8);
  return by_bytes(state, data + STRIDE, bytes - STRIDE);
}

#if defined(__x86_64__)
#include <cpuid.h>
#include <wmmintrin.h>

static int can_fold(void) {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && c & bit_PCLMUL;
}

/* Carry-less products move 64 bytes onto the next 64 without changing the checksum, until only the last are left. */
__attribute__((target("pclmul"))) static uint32_t by_folding(uint32_t state, const uint8_t *data, size_t bytes) {
  const __m128i powers = _mm_set_epi64x(0x1c6e41596, 0x154442bd4); /* x^480 and x^544, reduced and reflected */
  __m128i held[4], fresh;
  memcpy(held, data, 64);
  held[0] ^= _mm_cvtsi32_si128(state);
  for (data += 64, bytes -= 64; bytes >= 64; data += 64, bytes -= 64) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
      memcpy(&fresh, data + 16 * i, 16);
      held[i] = _mm_clmulepi64_si128(held[i], powers, 0) ^ _mm_clmulepi64_si128(held[i], powers, 0x11) ^ fresh;
    }
  }
  return by_bytes(by_bytes(0, (const uint8_t *)held, 64), data, bytes);
}
#endif

uint32_t ty_crc32(uint32_t so_far, const void *data, size_t bytes) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, fill_tables);
#if defined(__x86_64__)
  if (bytes >= 1024 && can_fold()) return ~by_folding(~so_far, data, bytes);
#endif
  return ~by_lanes(~so_far, data, bytes);
}
