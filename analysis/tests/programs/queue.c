/* One structure for each kind of list in sys/queue.h. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/queue.h>

struct word { SLIST_ENTRY(word) link; int length; };
struct job { long cost; STAILQ_ENTRY(job) link; const char *name; };
struct user { int id; double credit; LIST_ENTRY(user) link; };
struct page { long number, hits; char *owner; TAILQ_ENTRY(page) link; };

static SLIST_HEAD(, word) words;
static LIST_HEAD(, user) users;

int main(int argc, char **argv)
{
    STAILQ_HEAD(, job) jobs = STAILQ_HEAD_INITIALIZER(jobs);
    TAILQ_HEAD(, page) pages = TAILQ_HEAD_INITIALIZER(pages);
    for (int i = 0; i < argc * 100; i++) {
        struct word *word = malloc(sizeof *word);
        word->length = rand();
        SLIST_INSERT_HEAD(&words, word, link);
        struct job *job = malloc(sizeof *job);
        job->cost = rand();
        job->name = i % 2 ? "odd" : "even";
        STAILQ_INSERT_TAIL(&jobs, job, link);
        struct user *user = malloc(sizeof *user);
        user->id = i;
        user->credit = rand() / 3.0;
        LIST_INSERT_HEAD(&users, user, link);
        struct page *page = malloc(sizeof *page);
        *page = (struct page){.number = i, .hits = rand(), .owner = argv[i % argc]};
        TAILQ_INSERT_TAIL(&pages, page, link);
    }
    struct word *word;
    SLIST_FOREACH(word, &words, link)
        printf("%d\n", word->length);
    while (!STAILQ_EMPTY(&jobs)) {
        struct job *job = STAILQ_FIRST(&jobs);
        STAILQ_REMOVE_HEAD(&jobs, link);
        printf("%s %ld\n", job->name, job->cost);
        free(job);
    }
    struct user *user;
    LIST_FOREACH(user, &users, link)
        if (user->credit < user->id)
            LIST_REMOVE(user, link);
    struct page *page;
    TAILQ_FOREACH(page, &pages, link)
        if (page->hits % 3 == 0)
            TAILQ_REMOVE(&pages, page, link);
    TAILQ_FOREACH(page, &pages, link)
        printf("%ld %c\n", page->number, *page->owner);
    return 0;
}
