/* Accounts: what each user holds, against that user's limits. One lasts as long as its user has a
 * session, or an object such as a resident model. */
#ifndef UOPD_ACCOUNTS_H
#define UOPD_ACCOUNTS_H

#include "daemon/serve/settings.h"
#include "daemon/store/object.h"

struct account {
    struct node node;
    uid_t user;
    struct limits limits;
    struct owner owner; /* above the owners of all the user's sessions */
    uint64_t sessions, onlookers;
};

/* Finds or adds the user's. Returns NULL if memory ran out. */
struct account *account_of(struct list *accounts, const struct settings *settings,
                           struct store *store, uid_t user);

static inline const struct account *account_above(const struct owner *owner) {
    return CONTAINER_OF(owner_root(owner), struct account, owner);
}

/* Whether it is root's, or that of the user whom the daemon runs as. */
bool account_is_operator(const struct account *account);

/* Frees those that nothing needs. */
void accounts_sweep(struct list *accounts);

#endif
