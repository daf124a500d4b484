/* CRC-32C: the CPU's instruction where there is one (chosen at run time), a table otherwise. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_SUPPORTED __builtin_cpu_supports("sse4.2")
#elif defined(_M_X64)
#include <intrin.h>
static int crc_cpu_has_sse42(void) { int info[4]; __cpuid(info, 1); return info[2] >> 20 & 1; }
#define CRC_TARGET
#define CRC_SUPPORTED crc_cpu_has_sse42()
#elif defined(__aarch64__) && defined(__ARM_FEATURE_CRC32)
#define CRC_TARGET
#define CRC_SUPPORTED 1
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <sys/auxv.h>
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_SUPPORTED (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif

/* The instruction takes three cycles and starts one a cycle, so three lanes are computed in parallel. */
enum { CRC_LANE = 256 };
static uint32_t crc_of_byte[256];
static uint32_t crc_past_lane[4][256]; /* What each byte of a state becomes after a lane of zeros. */

static uint32_t crc32c_portable(uint32_t crc, const unsigned char *p, size_t n) {
    while (n--) crc = crc_of_byte[(crc ^ *p++) & 255] ^ crc >> 8;
    return crc;
}

/* Advances a raw state: callers invert it before and after. */
static uint32_t (*crc32c_update)(uint32_t, const unsigned char *, size_t) = crc32c_portable;

#ifdef CRC_TARGET
#ifdef __aarch64__
#include <arm_acle.h>
#define CRC_8 __crc32cd
#define CRC_4 __crc32cw
#define CRC_1 __crc32cb
#else
#define CRC_8 _mm_crc32_u64
#define CRC_4 _mm_crc32_u32
#define CRC_1 _mm_crc32_u8
#endif

static inline uint64_t crc_word(const unsigned char *p) { uint64_t w; memcpy(&w, p, 8); return w; }

static inline uint32_t crc_skip_lane(uint64_t crc) {
    return crc_past_lane[0][crc & 255] ^ crc_past_lane[1][crc >> 8 & 255] ^
           crc_past_lane[2][crc >> 16 & 255] ^ crc_past_lane[3][crc >> 24 & 255];
}

CRC_TARGET static uint32_t crc32c_hardware(uint32_t crc, const unsigned char *p, size_t n) {
    uint64_t a = crc;
    for (; n >= 3 * CRC_LANE; p += 3 * CRC_LANE, n -= 3 * CRC_LANE) {
        uint64_t first = 0, second = 0, third = 0;
        for (size_t i = 0; i < CRC_LANE; i += 8) {
            first = CRC_8(first, crc_word(p + i));
            second = CRC_8(second, crc_word(p + CRC_LANE + i));
            third = CRC_8(third, crc_word(p + 2 * CRC_LANE + i));
        }
        a = crc_skip_lane(crc_skip_lane(crc_skip_lane(a) ^ first) ^ second) ^ third;
    }
    for (; n >= 8; p += 8, n -= 8) a = CRC_8(a, crc_word(p));
    crc = (uint32_t)a;
    if (n >= 4) { uint32_t w; memcpy(&w, p, 4); crc = CRC_4(crc, w); p += 4; n -= 4; }
    while (n--) crc = CRC_1(crc, *p++);
    return crc;
}
#endif

static void crc32c_init(void) {
    static const unsigned char zeros[CRC_LANE] = {0};
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78u : 0);
        crc_of_byte[byte] = crc;
    }
#ifdef CRC_TARGET
    if (!CRC_SUPPORTED) return;
    for (uint32_t i = 0; i < 1024; i++)
        crc_past_lane[i >> 8][i & 255] = crc32c_hardware((i & 255) << (i >> 8) * 8, zeros, CRC_LANE);
    crc32c_update = crc32c_hardware;
#endif
}
