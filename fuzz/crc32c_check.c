/* Checks crc32c.h on its own, so that it can run under an emulator. The CPU must have the CRC instruction. */
#include <stdio.h>

#include "crc32c.h"

static int report_failure(const char *message) {
    fprintf(stderr, "crc32c: %s\n", message);
    return 1;
}

int main(void) {
    static unsigned char data[10 * CRC_LANE + 8];
    uint32_t seed = 1;
    for (size_t i = 0; i < sizeof data; i++) data[i] = (seed = seed * 1664525 + 1013904223) >> 24;

    crc32c_init();
    if (crc32c_update == crc32c_portable) return report_failure("the instruction was not selected");
    if (~crc32c_update(~0u, (const unsigned char *)"123456789", 9) != 0xe3069283) return report_failure("wrong check value");
    for (size_t start = 0; start < 8; start++)
        for (size_t size = 0; start + size <= sizeof data; size++)
            if (crc32c_update(seed, data + start, size) != crc32c_portable(seed, data + start, size))
                return report_failure("the instruction and the table disagree");
    puts("crc32c: the instruction and the table agree");
    return 0;
}
