/* The version of this release. The wheel and the pkg-config file read it from here. */
#ifndef UOPD_RELEASE_H
#define UOPD_RELEASE_H

#define UOPD_RELEASE "0.1.0"

#endif
