/* Runs generated instructions on compressed objects, and again on the same objects once they are wide.
 *
 * Each instruction exists twice. Its `subject` copy runs on several objects of a compressed pool, so the
 * first trial faults and the later ones take emitted code. The pool is then expanded, the objects get
 * their first contents back, and the `reference` copy, which never met a hidden address, repeats each
 * trial. The addresses are the same both times, so every register, flag and byte must be equal. */
#include "witness.h"
#include <cpuid.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

enum { WORDS = 40, OBJECTS = 600, TRIALS = 8, GENTLE_TRIALS = 5, RSP = 4 };

/* Sets a register to (origin + addend) / divisor. TARGET is the operand's address, OTHER the same place
 * in the next object, and OUTSIDE a place in no pool. */
struct preset {
    enum { UNUSED, CONSTANT, TARGET, OTHER, OUTSIDE } origin;
    int number;
    long addend, divisor;
};

struct instruction {
    void (*make_pool)(void), (*subject)(void), (*reference)(void);
    const char *text;
    int offset, alignment, undefined_flags, may_expand;
    struct preset presets[3];
};
extern const struct instruction instructions[];

struct machine {
    uint64_t registers[16], flags, signal;
    /* From the end of the red zone to above the stack pointer. */
    uint64_t stack[20];
    uint64_t outside[20];
    _Alignas(64) unsigned char xsave[2688];
} machine;

/* Signals arrive on this stack too. */
uint64_t stack[16384], *const stack_pointer = stack + 16000, saved_rsp;
void (*stub)(void);

/* Loads `machine`, jumps to `stub`, and stores `machine` again at `leave_stub`. */
void enter_stub(void);
#define EACH_REGISTER(line) \
    ".set at, 0\n .irp r, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15\n" line "\n .set at, at+8\n .endr\n"
#define VECTOR_STATE "mov $0xe7, %eax\n xor %edx, %edx\n"
_Static_assert(__builtin_offsetof(struct machine, xsave) == 512, "the assembly has this offset");
__asm__(".text\n enter_stub:\n"
        ".irp r, rbx, rbp, r12, r13, r14, r15\n push %\\r\n .endr\n mov %rsp, saved_rsp(%rip)\n"
        VECTOR_STATE "xrstor64 machine+512(%rip)\n push machine+128(%rip)\n popf\n"
        EACH_REGISTER("mov machine+at(%rip), %\\r") "jmp *stub(%rip)\n"
        "leave_stub:\n"
        EACH_REGISTER("mov %\\r, machine+at(%rip)") "mov saved_rsp(%rip), %rsp\n pushf\n pop machine+128(%rip)\n cld\n"
        VECTOR_STATE "xsave64 machine+512(%rip)\n fninit\n"
        ".irp r, r15, r14, r13, r12, rbp, rbx\n pop %\\r\n .endr\n ret\n");

#define STUB(name, bytes) \
    void name(void); \
    __asm__(".text\n .p2align 4\n" #name ": .cfi_startproc\n .byte " bytes "\n jmp leave_stub\n .cfi_endproc\n");
#define STUBS(number, bytes) STUB(subject##number, bytes) STUB(reference##number, bytes)

static uint64_t *objects[OBJECTS], contents[OBJECTS][WORDS], state = SEED;
static int rotation, failed;

static uint64_t random_word(void)
{
    uint64_t word = state += 0x9e3779b97f4a7c15;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    return word ^ word >> 27;
}

/* The first 24 words ask for every encoding. The rest stay zero, so that the pool stays worth compressing. */
static NOINLINE const uint64_t *choose_contents(int object)
{
    for (int word = 0; word < 24; word++) {
        /* With every other seed, links are hops with a few exceptions. */
        uint64_t noise = random_word(), reach = SEED % 2 && object > 100 && noise >> 56 ? 100 : object + 1;
        uint64_t earlier = (uint64_t)objects[object - noise % reach];
        const uint64_t choices[] = {
            earlier, noise % 100, 0, noise % 3 ? earlier : 0, noise, -(noise % 100), (uint64_t)&machine + noise % 64,
            noise % 30000, 0x1122334455667788, noise % 2000000000, earlier + 8, (noise % 100) << 32 | noise >> 57,
            0x4000000000000000 + (noise >> 12), noise >> 40, noise & 0xffffff00ffffff, (uint64_t)&machine + noise % 5, earlier,
        };
        contents[object][word] = choices[(word + rotation) % 17];
    }
    return contents[object];
}

/* Each pool needs its own site. */
#define POOL(number) \
    static NOINLINE void maker##number(void) \
    { \
        for (int object = 0; object < OBJECTS; object++) { \
            volatile uint64_t *words = objects[object] = calloc(WORDS, 8); \
            const uint64_t *chosen = choose_contents(object); \
            for (int word = 0; word < 24; word++) \
                words[word] = chosen[word]; \
        } \
    }

/* Each trial has two objects to itself. */
static int object_of(int instruction, int trial)
{
    return OBJECTS - 2 - 2 * (instruction * TRIALS + trial);
}

static uint64_t target_in(int object, const struct instruction *instruction)
{
    return ((uint64_t)objects[object] + instruction->offset) & -(uint64_t)instruction->alignment;
}

/* In a gentle trial the registers hold what the operand's fields hold elsewhere, so that stores mostly fit. */
static void choose_machine(struct machine *chosen, const struct instruction *instruction, int object, int trial)
{
    size_t offset = target_in(object, instruction) - (uint64_t)objects[object];
    const char *similar = (char *)contents[trial % 2 ? object : object + 1] + offset;
    int gentle = trial < GENTLE_TRIALS;

    uint64_t *words = (uint64_t *)chosen;
    for (size_t word = 0; word < sizeof *chosen / 8; word++) {
        uint64_t noise = random_word();
        words[word] = noise % 8 == 0 ? (uint64_t)objects[noise / 8 % OBJECTS] : (uint64_t)((int64_t)random_word() >> noise / 8 % 64);
        if (gentle && trial != 2)
            memcpy(&words[word], word < 16 ? similar : similar + word % 8 * 8, 8);
        else if (gentle)
            words[word] = noise % 4;
    }
    chosen->signal = 0;
    chosen->flags = (random_word() & 0xcd5) | 0x202;
    chosen->registers[RSP] = (uint64_t)stack_pointer;
    for (const struct preset *preset = instruction->presets; preset < instruction->presets + 3 && preset->origin; preset++) {
        const uint64_t origins[] = {0, 0, target_in(object, instruction), target_in(object + 1, instruction), (uint64_t)&machine.outside[8]};
        chosen->registers[preset->number] = (int64_t)(origins[preset->origin] + preset->addend) / preset->divisor;
    }

    /* Exceptions masked, four numbers on the x87 stack, and random opmasks. */
    unsigned low, high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    memset(chosen->xsave, 0, 160);
    memset(chosen->xsave + 416, 0, 160);
    memcpy(chosen->xsave, "\x7f\x03\x00\x20\xf0", 5);
    memcpy(chosen->xsave + 24, "\x80\x1f", 2);
    chosen->xsave[512] = low & 0xe7;
    for (int i = 0; i < 4; i++) {
        long double number = gentle ? random_word() % 100 : (int64_t)random_word() / 1000.0L;
        memcpy(chosen->xsave + 32 + 16 * i, &number, 10);
    }
    unsigned size, at, unused;
    static unsigned opmasks;
    if (!opmasks && low & 0x20 && __get_cpuid_count(13, 5, &size, &at, &unused, &unused))
        opmasks = at;
    for (int i = 0; opmasks && i < 64; i++)
        chosen->xsave[opmasks + i] = random_word();
}

static sigjmp_buf trapped;

static void on_trap(int signal)
{
    siglongjmp(trapped, signal);
}

static void run(void (*code)(void), const struct machine *before, struct machine *after, int undefined_flags)
{
    machine = *before;
    memcpy(stack_pointer - 16, machine.stack, sizeof machine.stack);
    stub = code;
    int signal = sigsetjmp(trapped, 1);
    if (signal) {
        *after = (struct machine){.signal = signal};
        return;
    }
    enter_stub();
    memcpy(machine.stack, stack_pointer - 16, sizeof machine.stack);
    /* `pop` moves the red zone's end. */
    if (machine.registers[RSP] > (uint64_t)stack_pointer)
        machine.stack[0] = 0;
    machine.flags &= ~undefined_flags;
    /* The last x87 instruction's addresses, and which components are in their initial state. */
    memset(machine.xsave + 6, 0, 18);
    memset(machine.xsave + 512, 0, 64);
    *after = machine;
}

static int differs(const char *what, const void *subject, const void *reference, size_t size, int trial)
{
    const uint64_t *got = subject, *wanted = reference;
    int count = 0;
    for (size_t word = 0; word < size / 8; word++)
        if (got[word] != wanted[word] && count++ < 4)
            printf("; trial %d, %s[%zu] is %lx, not %lx", trial, what, word, got[word], wanted[word]);
    return count > 0;
}

static void test_pool(const struct instruction *group)
{
    static struct machine before[PER_POOL][TRIALS], after[PER_POOL][TRIALS], wanted;
    static uint64_t results[OBJECTS][WORDS];
    rotation = random_word() % 17;
    group->make_pool();
    witness(objects[OBJECTS - 1], "before its instructions");
    for (int i = 0, may_be_wide = 0; i < PER_POOL; i++) {
        for (int trial = 0; trial < TRIALS; trial++) {
            choose_machine(&before[i][trial], &group[i], object_of(i, trial), trial);
            run(group[i].subject, &before[i][trial], &after[i][trial], group[i].undefined_flags);
        }
        may_be_wide |= group[i].may_expand;
        if (!may_be_wide)
            witness(objects[OBJECTS - 1], group[i].text);
    }

    /* A pool whose address reaches madvise is expanded for good. */
    CHECK(madvise(objects[OBJECTS - 1], 0, -1) == -1 && !is_hidden((uintptr_t)objects[OBJECTS - 1]));
    for (int object = 0; object < OBJECTS; object++) {
        memcpy(results[object], objects[object], sizeof *results);
        memcpy(objects[object], contents[object], sizeof *results);
    }

    for (int i = 0; i < PER_POOL; i++) {
        printf("%s", group[i].text);
        for (int trial = 0, wrong = 0; trial < TRIALS && !wrong; trial++) {
            const struct machine *got = &after[i][trial];
            int object = object_of(i, trial);
            run(group[i].reference, &before[i][trial], &wanted, group[i].undefined_flags);
#define PART(name) differs(#name, &got->name, &wanted.name, sizeof wanted.name, trial)
            wrong = PART(signal) || PART(registers) + PART(flags) + PART(stack) + PART(outside) + PART(xsave);
            wrong += differs("object", results[object], objects[object], sizeof *results, trial);
            wrong += differs("other", results[object + 1], objects[object + 1], sizeof *results, trial);
            failed |= wrong;
        }
        putchar('\n');
    }
    for (int object = 0; object < object_of(PER_POOL - 1, TRIALS - 1); object++)
        CHECK(!differs("bystander", results[object], contents[object], sizeof *results, -1));
}

int main(void)
{
    REQUIRE(__builtin_cpu_supports("avx"));
    setvbuf(stdout, NULL, _IOLBF, 0);
    signal(SIGFPE, on_trap);
    for (const struct instruction *group = instructions; group->text; group += PER_POOL)
        test_pool(group);
    return failed;
}
