// Virtual calls that have stayed in emitted code meet classes that they have not seen, deep in a
// recursion. Those throw, jump out, and look at the stack.
// expect: compressed
// emits: trap:destination
#include "witness.h"
#include <csetjmp>
#include <dlfcn.h>
#include <execinfo.h>
#include <new>
#include <sys/wait.h>

struct Term {
    Term *left = nullptr, *right = nullptr;
    long value = 0;
    long unused[6] = {};
    virtual unsigned long evaluate() const { return value; }
};

struct Sum : Term {
    unsigned long evaluate() const override { return left->evaluate() + 3 * right->evaluate() + value; }
};

struct Forward : Term {
    unsigned long evaluate() const override { return left->evaluate(); }
};

static jmp_buf landing;
static int frames, strangers;

struct Throwing : Term {
    unsigned long evaluate() const override { throw value; }
};

struct Jumping : Term {
    unsigned long evaluate() const override { longjmp(landing, 1); }
};

struct Tracing : Term {
    unsigned long evaluate() const override
    {
        void *returns[200];
        Dl_info module;
        frames = backtrace(returns, 200);
        for (int i = 0; i < frames; i++)
            strangers += !dladdr(returns[i], &module);
        return value;
    }
};

static Term *deepest;

static NOINLINE Term *grow(int depth, long number)
{
    void *memory = OPAQUE((char *)malloc(sizeof(Term)));
    Term *term = !depth ? new (memory) Term : depth % 5 ? (Term *)new (memory) Sum : new (memory) Forward;
    term->value = number % 100;
    if (!depth)
        return deepest = term;
    term->left = grow(depth - 1, 2 * number);
    if (depth % 5)
        term->right = grow(depth - 1, 2 * number + 1);
    return term;
}

// Its own callee-saved registers must come through whatever the newcomer does.
static NOINLINE unsigned long attempt(const Term *root)
{
    const Term *left = root->left, *right = root->right;
    unsigned long result;
    try {
        result = root->evaluate();
    } catch (long thrown) {
        result = thrown;
    }
    return result + left->value + 7 * right->left->value;
}

int main()
{
    Term *const root = grow(17, 1);
    witness(deepest, "after build");
    for (int round = 0; round < 6; round++)
        printf("%lx\n", attempt(root));
    // Only the first newcomer finds the calls checked, so each gets a process of its own.
    for (int kind = 0; kind < 3; kind++) {
        fflush(stdout);
        pid_t child = kind < 2 ? fork() : 0;
        if (child) {
            int status;
            CHECK(waitpid(child, &status, 0) == child && status == 0);
            continue;
        }
        Term *const newcomer = kind == 0   ? (Term *)new (deepest) Throwing
                               : kind == 1 ? (Term *)new (deepest) Jumping
                                           : new (deepest) Tracing;
        newcomer->value = 42;
        for (volatile int round = 0; round < 3; round = round + 1)
            printf("%lx\n", setjmp(landing) ? 0 : attempt(root));
        printf("%d frames, %d unknown\n", frames, strangers);
        witness(deepest, "after the newcomer");
        fflush(stdout);
        if (kind < 2)
            _exit(0);
    }
}
