/* The loop never waits. What cannot finish yet says so, and is called again on a later tick. */
#ifndef UOPD_PROGRESS_H
#define UOPD_PROGRESS_H

enum progress { FAILED, FINISHED, BLOCKED }; /* so that fail(...) gives FAILED, and true FINISHED */

#endif
