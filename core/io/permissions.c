// Giving a new file the owner and the permissions of the one that it replaces.
#include <stdlib.h>
#include <unistd.h>

#include "core/io/file.h"

#ifdef __linux__
#include <linux/limits.h>
#include <sys/xattr.h>

// With an access control list, the mode's group bits are only a mask, so the mode alone would let others in.
static void copy_access_list(const char *path, int descriptor) {
    static const char name[] = "system.posix_acl_access";
    void *list = malloc(XATTR_SIZE_MAX);
    const ssize_t size = list ? getxattr(path, name, list, XATTR_SIZE_MAX) : -1;
    if (size > 0)
        fsetxattr(descriptor, name, list, (size_t)size, 0);
    else
        fremovexattr(descriptor, name); // the folder's default, which the old file did not have
    free(list);
}
#else
static void copy_access_list(const char *path, int descriptor) { (void)path, (void)descriptor; }
#endif

// Failures are passed over: only root may give a file away, and some file systems have no permissions.
void file_copy_permissions(const char *path, const struct stat *old, int descriptor) {
    mode_t mode = old->st_mode & 0777;
    if (fchown(descriptor, (uid_t)-1, old->st_gid))
        mode &= ~(mode_t)S_IRWXG | (mode & S_IRWXO) << 3; // another group gets no more than everyone had
    copy_access_list(path, descriptor);
    (void)fchmod(descriptor, mode);
    (void)!fchown(descriptor, old->st_uid, (gid_t)-1);
}
