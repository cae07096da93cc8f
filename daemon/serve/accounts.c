#include "daemon/serve/accounts.h"

#include <stdlib.h>
#include <unistd.h>

struct account *account_of(struct list *accounts, const struct settings *settings,
                           struct store *store, uid_t user) {
    LIST_EACH (node, accounts)
        if (CONTAINER_OF(node, struct account, node)->user == user)
            return CONTAINER_OF(node, struct account, node);
    struct account *account = malloc(sizeof *account);
    if (!account) return NULL;
    *account = (struct account){.user = user,
                                .limits = settings->limits,
                                .owner = {.store = store, .limits = &account->limits}};
    for (size_t i = 0; i < settings->user_count; i++)
        if (settings->users[i].user == user) account->limits = settings->users[i].limits;
    list_append(accounts, &account->node);
    return account;
}

bool account_is_operator(const struct account *account) {
    return account->user == 0 || account->user == geteuid();
}

void accounts_sweep(struct list *accounts) {
    LIST_EACH (node, accounts) {
        struct account *account = CONTAINER_OF(node, struct account, node);
        if (account->sessions || account->onlookers || !owner_is_clear(&account->owner)) continue;
        list_remove(node);
        free(account);
    }
}
