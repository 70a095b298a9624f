/* Two uthash tables, keyed by an integer and by text inside the item. */
#include <stdio.h>
#include <uthash.h>

struct account { int id; long balance; UT_hash_handle hh; };
struct name { char text[20]; struct account *account; UT_hash_handle hh; };

static struct account *accounts;

static struct account *account_of(int id)
{
    struct account *account;
    HASH_FIND_INT(accounts, &id, account);
    if (!account) {
        account = calloc(1, sizeof *account);
        account->id = id;
        HASH_ADD_INT(accounts, id, account);
    }
    return account;
}

int main(int argc, char **argv)
{
    struct name *names = NULL, *name, *next;
    for (int i = 0; i < argc * 1000; i++) {
        name = malloc(sizeof *name);
        snprintf(name->text, sizeof name->text, "n%d", i);
        name->account = account_of(rand() % 100);
        name->account->balance += i;
        HASH_ADD_STR(names, text, name);
    }
    HASH_FIND_STR(names, argv[0], name);
    printf("%ld\n", name ? name->account->balance : 0);
    HASH_ITER(hh, names, name, next) {
        HASH_DEL(names, name);
        free(name);
    }
    return 0;
}
