// expect: compressed
#define FIELDS long double extended; double real; float single; short small;
#include "case.h"

int main(void)
{
    build(NULL);
    long double total = 0;
    EACH(node) {
        __asm__ volatile("fildq %4; fsts %1; fld1; faddp; fstl %0; fists %2; fsqrt; fstpt %3"
                         : "=m"(node->real), "=m"(node->single), "=m"(node->small), "=m"(node->extended)
                         : "m"(node->value) : "st", "st(1)");
        total += node->extended * node->real - node->single / (long double)node->small;
        node->value = total;
    }
    printf("%La\n", total);
    report("end");
}
