/* What client.c offers the rest of the library, and the `uopd` program. */
#ifndef UOPD_CLIENT_H
#define UOPD_CLIENT_H

#include "protocol/client/exchange.h"

/* As uopd_connect, with more frame flags for its hello. */
bool session_connect(const char *socket, uint16_t flags, uopd_session **session,
                     struct error *error);

/* An exchange of one request. Unless `answer` is NULL it receives the answer's body. */
bool session_ask(uopd_session *session, enum request type, uint16_t flags, struct cursor body,
                 struct bytes *answer, struct error *error);

/* A request that makes an object. Its head starts with the object's id, which is filled in. */
struct creation {
    enum object_kind kind;
    enum request type;
    void *head;
    size_t head_size;
    struct cursor tail;
    struct bytes *answer; /* may be NULL */
};
bool session_create(uopd_session *session, struct creation creation, uint32_t *id,
                    struct error *error);
enum uopd_status session_destroy(uopd_session *session, enum object_kind kind, uint32_t id);

#endif
