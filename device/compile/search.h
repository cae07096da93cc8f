/* Finds vendors' libraries by their files: in toolkits, pip's wheels and conda's environments. */
#ifndef UOPD_SEARCH_H
#define UOPD_SEARCH_H

struct search {
    const char *files;   /* a pattern for glob, with braces, as are all below */
    const char *package; /* where wheels put them, under site-packages */
    void (*visit)(const char *path, void *context);
    void *context;
};

#define IN_TOOLKIT "/{lib64,lib}"

/* In the folders that match a pattern. */
void search_matches(const struct search *search, const char *pattern);

/* At the pattern `below`, under each of `folders`: a list with colons between, or NULL. Those are
 * taken as they are spelled. */
void search_folders(const struct search *search, const char *folders, const char *below);

/* In the environment that this program is installed in, then in $PYTHONPATH, then in each
 * environment whose bin/ is on $PATH. */
void search_environments(const struct search *search);

#endif
