/* The gate's optional fast path. core.py loads it; it is no Python module.

   It knows no policy. Python gives it zones: folders beneath which all is allowed, but for paths that hold
   one of the zone's marks. Here a plain call on a plain path in a zone is performed as Python would perform
   it. All else goes back to Python untouched, as does any call that fails, so that there is one place for
   refusals and odd errors. The working folder is the host's /proc. */
#ifdef __linux__
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/openat2.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

/* core.py has these too. */
enum { ZONES = 64, ACTORS = 64, NOTE_BYTES = 1 << 16 };
enum { READ = 1, WRITE = 2, NOTE_READS = 4, NOTE_WRITES = 8, READS_CONTINUE = 16 };

enum { PAGE = 4096, PIECE = 256, LONGEST_PATH = 1024, NOTE_MS = 50 };
#define PLAIN_FLAGS                                                                                    \
    (O_ACCMODE | O_CREAT | O_EXCL | O_TRUNC | O_APPEND | O_NONBLOCK | O_NOCTTY | O_NOFOLLOW | O_CLOEXEC | \
     O_DIRECTORY | KERNEL_LARGEFILE)
/* glibc defines O_LARGEFILE as 0 on 64-bit machines, and musl passes the kernel's bit. */
#ifdef __aarch64__
#define KERNEL_LARGEFILE 0400000
#else
#define KERNEL_LARGEFILE 0100000
#endif

struct zone {
    char *folder; /* With a final slash. */
    char *marks;  /* Strings, up to an empty one. */
    int rights;
};

struct core {
    struct zone zones[ZONES];
    uint32_t actors[ACTORS]; /* The threads whose process chains Python has taken. */
    struct { uint32_t thread; int file; } status; /* The last /proc/N/status that was read, or thread 0. */
    char *notes;
    size_t noted;
    unsigned turn;
};

struct call {
    struct core *core;
    int listener;
    struct seccomp_notif *notice;
    int actor;
};

struct place {
    char path[LONGEST_PATH + 2];
    struct zone *zone;
};

static int64_t milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

struct core *core_new(char *notes) {
    struct core *core = calloc(1, sizeof *core);
    if (core) core->notes = notes;
    return core;
}

/* The strings stay the caller's. A null folder clears the zone. */
void core_set_zone(struct core *core, int number, char *folder, char *marks, int rights) {
    core->zones[number] = (struct zone){folder, marks, rights};
}

void core_set_actor(struct core *core, int number, uint32_t thread) { core->actors[number] = thread; }

size_t core_take_notes(struct core *core) {
    size_t noted = core->noted;
    core->noted = 0;
    return noted;
}

static bool copy(struct call *call, void *into, uint64_t address, size_t size) {
    struct iovec local = {into, size}, remote = {(void *)address, size};
    return process_vm_readv(call->notice->pid, &local, 1, &remote, 1, 0) == (ssize_t)size;
}

/* The page after a string's end may not be mapped. */
static bool copy_string(struct call *call, char *into, uint64_t address, size_t room) {
    for (size_t done = 0, size; done < room; done += size) {
        size = PAGE - (address + done) % PAGE;
        if (size > PIECE) size = PIECE;
        if (size > room - done) size = room - done;
        if (!copy(call, into + done, address + done, size)) return false;
        if (memchr(into + done, 0, size)) return true;
    }
    return false;
}

static void name_link(char link[48], struct call *call, int descriptor) {
    if (descriptor == AT_FDCWD) snprintf(link, 48, "%u/cwd", call->notice->pid);
    else snprintf(link, 48, "%u/fd/%d", call->notice->pid, descriptor);
}

static bool read_link(struct call *call, int descriptor, char *into) {
    char link[48];
    name_link(link, call, descriptor);
    ssize_t length = readlink(link, into, LONGEST_PATH);
    if (length <= 0 || length >= LONGEST_PATH) return false;
    into[length] = 0;
    return into[0] == '/' && !strstr(into, " (deleted)");
}

static bool covers(struct zone *zone, const char *slashed) {
    size_t length = zone->folder ? strlen(zone->folder) : 0;
    if (!length || strncmp(slashed, zone->folder, length) || !slashed[length]) return false;
    char folded[LONGEST_PATH + 2], *to = folded;
    for (const char *from = slashed + length - 1; *from; from++)
        *to++ = *from >= 'A' && *from <= 'Z' ? *from + 'a' - 'A' : *from;
    *to = 0;
    for (const char *mark = zone->marks; *mark; mark += strlen(mark) + 1)
        if (strstr(folded, mark)) return false;
    return true;
}

static bool find_zone(struct call *call, struct place *place, int rights) {
    char *end = place->path + strlen(place->path);
    strcpy(end, "/");
    bool plain = !strstr(place->path, "//") && !strstr(place->path, "/./") && !strstr(place->path, "/../");
    place->zone = NULL;
    for (struct zone *zone = call->core->zones; plain && !place->zone && zone < call->core->zones + ZONES; zone++)
        if ((zone->rights & rights) == rights && covers(zone, place->path)) place->zone = zone;
    *end = 0;
    if (!place->zone) return false;
    return call->actor >= 0 || !(place->zone->rights & (rights & WRITE ? NOTE_WRITES : NOTE_READS));
}

static bool locate_text(struct call *call, struct place *place, int folder, const char *path, int rights) {
    place->path[0] = 0;
    if (*path != '/') {
        if (!strncmp(path, "./", 2)) path += 2;
        if (!read_link(call, folder, place->path)) return false;
        strcat(place->path, "/");
    }
    if (strlen(place->path) + strlen(path) >= LONGEST_PATH) return false;
    strcat(place->path, path);
    return find_zone(call, place, rights);
}

static bool locate(struct call *call, struct place *place, int folder, uint64_t address, int rights) {
    char path[LONGEST_PATH];
    return copy_string(call, path, address, sizeof path) && locate_text(call, place, folder, path, rights);
}

/* Once the thread has gone, what was read under its id may be another's. */
static bool is_waiting(struct call *call) {
    return !ioctl(call->listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &call->notice->id);
}

static int open_without_links(const char *path, int flags, int mode) {
    struct open_how how = {(unsigned)flags | O_CLOEXEC, (unsigned)mode, RESOLVE_NO_SYMLINKS};
    return syscall(SYS_openat2, AT_FDCWD, path, &how, sizeof how);
}

static int open_parent(struct place *place, char **name) {
    char *slash = strrchr(place->path, '/');
    *slash = 0;
    int parent = open_without_links(slash == place->path ? "/" : place->path, O_PATH | O_DIRECTORY, 0);
    *slash = '/';
    *name = slash + 1;
    return parent;
}

static bool read_umask(int file) {
    char status[128] = {0};
    char *line = pread(file, status, sizeof status - 1, 0) > 0 ? strstr(status, "\nUmask:\t") : NULL;
    if (line) umask(strtol(line + 8, NULL, 8));
    return line;
}

/* It is read each time. To keep it, `umask` would have to be trapped, and a signal could then make that fail.
   The open file stays with its thread, whichever has the id later. */
static bool take_umask(struct call *call) {
    struct core *core = call->core;
    char path[48];
    if (core->status.thread == call->notice->pid && read_umask(core->status.file)) return true;
    snprintf(path, sizeof path, "%u/status", call->notice->pid);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    if (core->status.thread) close(core->status.file);
    core->status.thread = call->notice->pid;
    core->status.file = file;
    return read_umask(file);
}

static void note(struct call *call, struct place *place, int kind) {
    struct core *core = call->core;
    if (place->zone->rights & kind)
        core->noted += 1 + sprintf(core->notes + core->noted, "%s %d %d %d %s", kind == NOTE_READS ? "read" : "write",
                                   call->notice->data.nr, (int)(place->zone - core->zones), call->actor, place->path);
}

static void note_removal(struct core *core, struct stat *status) {
    core->noted += 1 + sprintf(core->notes + core->noted, "gone %lu %lu %lu /", (unsigned long)status->st_ino,
                               (unsigned long)status->st_dev, (unsigned long)status->st_nlink);
}

static bool answer(struct call *call, int error, int flags) {
    struct seccomp_notif_resp response = {call->notice->id, 0, -error, flags};
    ioctl(call->listener, SECCOMP_IOCTL_NOTIF_SEND, &response);
    return true;
}

static bool inject(struct call *call, int descriptor, int flags) {
    struct seccomp_notif_addfd request = {call->notice->id, SECCOMP_ADDFD_FLAG_SEND, descriptor, 0, flags & O_CLOEXEC};
    if (ioctl(call->listener, SECCOMP_IOCTL_NOTIF_ADDFD, &request) < 0) answer(call, errno, 0);
    close(descriptor);
    return true;
}

static bool serve_open(struct call *call, int folder, uint64_t address, int flags, int mode) {
    struct place place;
    struct stat status;
    bool changes = flags & (O_ACCMODE | O_CREAT | O_TRUNC);
    if (flags & ~PLAIN_FLAGS || (changes && (flags & O_DIRECTORY || !(flags & O_ACCMODE)))) return false;
    if (!locate(call, &place, folder, address, changes ? READ | WRITE : READ)) return false;
    if (flags & O_CREAT && !take_umask(call)) return false;
    /* A FIFO would block, a device may be withheld, and a file with a second name must first be copied. */
    if (!(flags & O_CREAT && flags & O_EXCL) && !lstat(place.path, &status)) {
        if (!S_ISREG(status.st_mode) && (changes || !S_ISDIR(status.st_mode))) return false;
        if (changes && status.st_nlink > 1) return false;
    }
    if (!is_waiting(call)) return true;
    bool continues = !changes && place.zone->rights & READS_CONTINUE;
    int opened = continues ? open_without_links(place.path, O_PATH | (flags & O_DIRECTORY), 0)
                           : open_without_links(place.path, flags | O_NOCTTY, flags & O_CREAT ? mode & 07777 : 0);
    if (opened < 0) return errno == ENOENT && answer(call, ENOENT, 0);
    note(call, &place, changes ? NOTE_WRITES : NOTE_READS);
    if (!continues) return inject(call, opened, flags);
    close(opened);
    return answer(call, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE);
}

static bool serve_mkdir(struct call *call, int folder, uint64_t address, int mode) {
    struct place place;
    char *name;
    if (!locate(call, &place, folder, address, READ | WRITE) || !take_umask(call) || !is_waiting(call)) return false;
    int parent = open_parent(&place, &name);
    if (parent < 0) return errno == ENOENT && answer(call, ENOENT, 0);
    int error = mkdirat(parent, name, mode & 07777) ? errno : 0;
    close(parent);
    if (!error) note(call, &place, NOTE_WRITES);
    return (!error || error == EEXIST) && answer(call, error, 0);
}

static bool serve_unlink(struct call *call, int folder, uint64_t address, int flags) {
    struct place place;
    struct stat status;
    char *name;
    if (flags & ~AT_REMOVEDIR || !locate(call, &place, folder, address, READ | WRITE)) return false;
    if (!is_waiting(call)) return false;
    int parent = open_parent(&place, &name);
    if (parent < 0) return false;
    int error = fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) || unlinkat(parent, name, flags) ? errno : 0;
    close(parent);
    if (error) return error == ENOENT && answer(call, ENOENT, 0);
    note_removal(call->core, &status);
    note(call, &place, NOTE_WRITES);
    return answer(call, 0, 0);
}

/* Only a file, for a folder or a link can carry names into a rule. */
static bool serve_rename(struct call *call, int old_folder, uint64_t old, int folder, uint64_t new, int flags) {
    struct place source, place;
    struct stat moved, replaced;
    char *old_name, *name;
    if (flags & ~RENAME_NOREPLACE || !locate(call, &source, old_folder, old, READ | WRITE)) return false;
    if (!locate(call, &place, folder, new, READ | WRITE) || source.zone != place.zone) return false;
    if (!is_waiting(call)) return false;
    int from = open_parent(&source, &old_name), to = open_parent(&place, &name);
    bool is_file = from >= 0 && !fstatat(from, old_name, &moved, AT_SYMLINK_NOFOLLOW) && S_ISREG(moved.st_mode);
    bool replaces = to >= 0 && !fstatat(to, name, &replaced, AT_SYMLINK_NOFOLLOW);
    bool done = is_file && to >= 0 && !syscall(SYS_renameat2, from, old_name, to, name, flags);
    if (from >= 0) close(from);
    if (to >= 0) close(to);
    if (!done) return false;
    if (replaces && strcmp(source.path, place.path)) note_removal(call->core, &replaced);
    note(call, &source, NOTE_WRITES);
    note(call, &place, NOTE_WRITES);
    return answer(call, 0, 0);
}

/* What a path names or, without an address, what `folder` has open. The change is made to what was judged. */
static int pin(struct call *call, struct place *place, int folder, uint64_t address, bool follows) {
    char link[48], path[LONGEST_PATH], again[48];
    struct stat theirs, ours;
    int number;
    if (address && !copy_string(call, path, address, sizeof path)) return -1;
    /* glibc changes a mode without following links by way of this path. */
    bool by_proc = address && follows && sscanf(path, "/proc/self/fd/%6d", &number) == 1 &&
                   sprintf(again, "/proc/self/fd/%d", number) && !strcmp(path, again);
    bool by_name = address && !by_proc;
    if (by_name) {
        if (!locate_text(call, place, folder, path, READ | WRITE)) return -1;
    } else {
        if (by_proc) folder = number;
        if (folder < 0) return -1;
        name_link(link, call, folder);
        /* The link of an O_PATH descriptor has neither of these bits. */
        if (!by_proc && (lstat(link, &theirs) || !(theirs.st_mode & (S_IRUSR | S_IWUSR)))) return -1;
        if (!read_link(call, folder, place->path) || !find_zone(call, place, READ | WRITE)) return -1;
        if (stat(link, &theirs)) return -1;
    }
    int pinned = open_without_links(place->path, O_PATH, 0);
    if (pinned < 0) return -1;
    if (!fstat(pinned, &ours) && (S_ISDIR(ours.st_mode) || (S_ISREG(ours.st_mode) && ours.st_nlink == 1)) &&
        (by_name || (ours.st_dev == theirs.st_dev && ours.st_ino == theirs.st_ino)) && is_waiting(call))
        return pinned;
    close(pinned);
    return -1;
}

enum change { MODE, OWNER, TIMES };

static bool serve_change(struct call *call, int folder, uint64_t address, enum change change, uint64_t a, uint64_t b) {
    struct place place;
    struct timespec times[2];
    char link[48];
    if (change == TIMES && a && !copy(call, times, a, sizeof times)) return false;
    int pinned = pin(call, &place, folder, address, change == MODE);
    if (pinned < 0) return false;
    snprintf(link, sizeof link, "self/fd/%d", pinned);
    int failed = change == MODE    ? chmod(link, a & 07777)
                 : change == OWNER ? fchownat(pinned, "", a, b, AT_EMPTY_PATH)
                                   : utimensat(pinned, "", a ? times : NULL, AT_EMPTY_PATH);
    close(pinned);
    if (!failed && address) note(call, &place, NOTE_WRITES);
    return !failed && answer(call, 0, 0);
}

/* False if the call is Python's to serve. Nothing has been changed then. */
static bool serve(struct call *call) {
    const __u64 *a = call->notice->data.args;
    for (int actor = 0; actor < ACTORS; actor++)
        if (call->core->actors[actor] == call->notice->pid) call->actor = actor;
    switch (call->notice->data.nr) {
#ifdef SYS_open
    case SYS_open: return serve_open(call, AT_FDCWD, a[0], a[1], a[2]);
    case SYS_mkdir: return serve_mkdir(call, AT_FDCWD, a[0], a[1]);
    case SYS_unlink: return serve_unlink(call, AT_FDCWD, a[0], 0);
    case SYS_rmdir: return serve_unlink(call, AT_FDCWD, a[0], AT_REMOVEDIR);
    case SYS_rename: return serve_rename(call, AT_FDCWD, a[0], AT_FDCWD, a[1], 0);
    case SYS_chmod: return a[0] && serve_change(call, AT_FDCWD, a[0], MODE, a[1], 0);
#endif
    case SYS_openat: return serve_open(call, a[0], a[1], a[2], a[3]);
    case SYS_mkdirat: return serve_mkdir(call, a[0], a[1], a[2]);
    case SYS_unlinkat: return serve_unlink(call, a[0], a[1], a[2]);
    case SYS_renameat: return serve_rename(call, a[0], a[1], a[2], a[3], 0);
    case SYS_renameat2: return serve_rename(call, a[0], a[1], a[2], a[3], a[4]);
    case SYS_fchmodat: return a[1] && serve_change(call, a[0], a[1], MODE, a[2], 0);
    case SYS_fchmod: return serve_change(call, a[0], 0, MODE, a[1], 0);
    case SYS_fchown: return serve_change(call, a[0], 0, OWNER, a[1], a[2]);
    case SYS_utimensat:
        return !((int)a[3] & ~(a[1] ? AT_SYMLINK_NOFOLLOW : 0)) && serve_change(call, a[0], a[1], TIMES, a[2], 0);
    }
    return false;
}

/* As poll(2), but the first `listeners` are served here. It also returns when notes are due.
   Gives the place of the listener whose call, in `notice`, is Python's to serve, or else -1. */
int core_poll(struct core *core, struct pollfd *watched, int count, int listeners, int timeout,
              struct seccomp_notif *notice) {
    int64_t deadline = timeout < 0 ? INT64_MAX : milliseconds() + timeout;
    for (;;) {
        int64_t now = milliseconds();
        if (core->noted && deadline > now + NOTE_MS) deadline = now + NOTE_MS;
        int wait = deadline == INT64_MAX ? -1 : deadline > now ? deadline - now : 0;
        bool others = poll(watched, count, wait) <= 0 || !wait;
        for (int place = 0; place < count; place++)
            others |= place < listeners ? watched[place].revents & ~POLLIN : watched[place].revents;
        core->turn++;
        for (int step = 0; step < listeners; step++) {
            int place = (core->turn + step) % listeners;
            struct call call = {core, watched[place].fd, notice, -1};
            if (core->noted > NOTE_BYTES - 4 * LONGEST_PATH) return -1;
            if (!(watched[place].revents & POLLIN)) continue;
            memset(notice, 0, sizeof *notice);
            if (!ioctl(call.listener, SECCOMP_IOCTL_NOTIF_RECV, notice) && !serve(&call)) return place;
        }
        if (others) return -1;
    }
}
#endif
