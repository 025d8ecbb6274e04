/* AMX for a CPU that lacks it. Its instructions raise SIGILL there, and this handler decodes and performs them, as
 * strictly as the hardware: whatever that would refuse ends the process. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };

static __thread struct {
  struct {
    uint8_t palette, unused[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } shape;
  _Alignas(64) uint8_t tiles[8][16][64];
} unit;
static struct sigaction before;

static void demand(int holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "AMX would fault: %s\n", what);
  abort();
}

static float from_bfloat(const uint8_t *bytes) {
  uint32_t bits = (uint32_t)bytes[1] << 24 | bytes[0] << 16;
  float value;
  bits &= bits & 0x7f800000 ? ~0u : 0x80000000;
  memcpy(&value, &bits, 4);
  return value;
}

static void multiply(int opcode, int prefix, int to, int left, int right) {
  int rows = unit.shape.rows[to], words = unit.shape.rows[right], columns = unit.shape.bytes[to] / 4;
  demand(to != left && to != right && left != right, "a tile is named twice");
  demand(rows && words && rows == unit.shape.rows[left] && 4 * words == unit.shape.bytes[left] &&
             4 * columns == unit.shape.bytes[right], "the tiles' shapes do not match");
  int signed_left = prefix == PREFIX_F2 || prefix == PREFIX_F3, signed_right = prefix == PREFIX_F2 || prefix == PREFIX_66;
  for (int m = 0; m < rows; m++)
    for (int k = 0; k < words; k++)
      for (int n = 0; n < columns; n++) {
        const uint8_t *a = unit.tiles[left][m] + 4 * k, *b = unit.tiles[right][k] + 4 * n;
        void *sum = unit.tiles[to][m] + 4 * n;
        if (opcode == 0x5c)
          *(float *)sum += from_bfloat(a) * from_bfloat(b) + from_bfloat(a + 2) * from_bfloat(b + 2);
        for (int i = 0; opcode == 0x5e && i < 4; i++)
          *(uint32_t *)sum += (signed_left ? (int8_t)a[i] : a[i]) * (signed_right ? (int8_t)b[i] : b[i]);
      }
}

/* Returns the instruction's end. A tile's rows lie `pitch` apart, which the index register gives. */
static const uint8_t *decode_address(const uint8_t *code, const greg_t *registers, uint8_t **address, int64_t *pitch) {
  static const int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  const uint8_t *next = code + 5;
  int mode = code[4] >> 6, base = code[4] & 7, scaled = base == 4;
  *pitch = 0;
  if (scaled) {
    int index = (*next >> 3 & 7) | (~code[1] & 0x40) >> 3;
    if (index != 4) *pitch = registers[names[index]] << (*next >> 6);
    base = *next++ & 7;
  }
  int32_t displacement = 0;
  int absolute = mode == 0 && base == 5;
  if (mode == 1) displacement = (int8_t)*next++;
  if (mode == 2 || absolute) memcpy(&displacement, next, 4), next += 4;
  int64_t start = !absolute ? registers[names[base | (~code[1] & 0x20) >> 2]] : scaled ? 0 : (int64_t)next;
  *address = (uint8_t *)(start + displacement);
  return next;
}

static void perform(int signal, siginfo_t *info, void *context) {
  (void)info;
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
  if (code[0] != 0xc4 || (code[1] & 31) != 2 || !memchr("\x49\x4b\x5c\x5e", code[3], 4)) {
    sigaction(signal, &before, NULL);
    return;
  }
  int opcode = code[3], prefix = code[2] & 3, tile = code[4] >> 3 & 7, has_address = code[4] >> 6 != 3;
  uint8_t *address = NULL;
  int64_t pitch = 0;
  if (has_address) next = decode_address(code, registers, &address, &pitch);
  if (opcode == 0x49 && prefix == NO_PREFIX) {
    memset(&unit, 0, sizeof unit);
    if (has_address) memcpy(&unit.shape, address + pitch, 64);
    for (int i = 0; i < 8; i++)
      demand(unit.shape.rows[i] <= 16 && unit.shape.bytes[i] <= 64 && unit.shape.bytes[i] % 4 == 0, "a tile is too large");
  } else {
    demand(unit.shape.palette == 1 && unit.shape.rows[tile], "the tiles are not configured");
    if (opcode == 0x49) memset(unit.tiles[tile], 0, sizeof *unit.tiles);
    if (opcode > 0x4b) multiply(opcode, prefix, tile, code[4] & 7, ~code[2] >> 3 & 15);
    for (int row = 0; opcode == 0x4b && row < unit.shape.rows[tile]; row++, address += pitch)
      if (prefix == PREFIX_F3)
        memcpy(address, unit.tiles[tile][row], unit.shape.bytes[tile]);
      else
        memcpy(unit.tiles[tile][row], address, unit.shape.bytes[tile]);
  }
  registers[REG_RIP] = (greg_t)next;
}

void start(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = perform, .sa_flags = SA_SIGINFO}, &before); }

void stop(void) { sigaction(SIGILL, &before, NULL); }
