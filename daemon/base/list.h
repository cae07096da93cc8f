/* Doubly linked lists whose nodes lie in their elements. */
#ifndef UOPD_LIST_H
#define UOPD_LIST_H

#include <stdbool.h>
#include <stddef.h>

#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* Both start as {0}. */
struct node {
    struct node *previous, *next;
    struct list *list;
};
struct list {
    struct node *first, *last;
    size_t count;
};

/* The body may remove `node`, but no other. */
#define LIST_EACH(at, list)                                                                        \
    for (struct node *at = (list)->first, *following; at && (following = at->next, 1);             \
         at = following)

/* Does nothing if the node is in no list. */
static inline void list_remove(struct node *node) {
    struct list *list = node->list;
    if (!list) return;
    *(node->previous ? &node->previous->next : &list->first) = node->next;
    *(node->next ? &node->next->previous : &list->last) = node->previous;
    list->count--;
    *node = (struct node){0};
}

/* These take the node out of any list that it is in. */
static inline void list_append(struct list *list, struct node *node) {
    list_remove(node);
    *node = (struct node){list->last, NULL, list};
    *(list->last ? &list->last->next : &list->first) = node;
    list->last = node;
    list->count++;
}

static inline void list_prepend(struct list *list, struct node *node) {
    list_remove(node);
    *node = (struct node){NULL, list->first, list};
    *(list->first ? &list->first->previous : &list->last) = node;
    list->first = node;
    list->count++;
}

#endif
