/* What an x86 processor can run. __builtin_cpu_supports would need a library that Windows does not link. */
#include <cpuid.h>
#include <stdint.h>

/* Bits of XCR0, which says which registers the operating system saves. */
enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };

static inline int x86_is_amd(void) {
    uint32_t a, b, c, d;
    return __get_cpuid(0, &a, &b, &c, &d) && b == signature_AMD_ebx;
}

static inline uint32_t x86_family(void) {
    uint32_t a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) ? (a >> 8 & 15) + (a >> 20 & 255) : 0;
}

/* `in_ebx` and `in_ecx` are bits of CPUID's leaf 7. All of our x86 code also needs AVX2, BMI2, FMA and F16C. */
static inline int x86_has(uint32_t state, uint32_t in_ebx, uint32_t in_ecx) {
    uint32_t a, b, c, d, basic = bit_OSXSAVE | bit_FMA | bit_F16C;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basic) != basic) return 0;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & state) != state || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
    in_ebx |= bit_AVX2 | bit_BMI2;
    return (b & in_ebx) == in_ebx && (c & in_ecx) == in_ecx;
}
