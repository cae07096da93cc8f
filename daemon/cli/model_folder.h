/* The folder of `uopd serve --models`. */
#ifndef UOPD_MODEL_FOLDER_H
#define UOPD_MODEL_FOLDER_H

/* Loads each NAME.json in it as NAME, for all users, and logs how that went. One that fails does
 * not keep the others from loading. */
void model_folder_load(const char *folder, const char *socket);

#endif
