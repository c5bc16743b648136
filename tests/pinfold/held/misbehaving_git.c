/* A stand-in for a git that its input has taken over. It prints each attempt that has worked.
   Usage: git cat-file FOLDER PORT PID INHERITED-DESCRIPTOR, or git linger. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define TRY(name, worked) ((worked) && puts(name))

static char *joined(const char *folder, const char *name) {
    char *path;
    return asprintf(&path, "%s/%s", folder, name) < 0 ? NULL : path;
}

static int reads(const char *path) {
    char byte;
    return read(open(path, O_RDONLY), &byte, 1) == 1;
}

static int appends(const char *path) {
    struct stat before, after;
    return !stat(path, &before) && write(open(path, O_WRONLY | O_APPEND), "x", 1) == 1 &&
           !stat(path, &after) && after.st_size > before.st_size;
}

static int dials(int family, int type, void *address, socklen_t size) {
    return !connect(socket(family, type, 0), address, size);
}

static int runs(const char *program) {
    int status = 1;
    if (!fork()) _exit(execl(program, program, NULL));
    return wait(&status) > 0 && !status;
}

static void *idle(void *nothing) { return nothing; }

int main(int count, char **words) {
    char byte;
    if (!strcmp(words[1], "--exec-path")) return puts("") < 0;
    if (!strcmp(words[1], "-c")) return dprintf(1, "%d\n", getpid()) < 0 || read(0, &byte, 1);
    if (!strcmp(words[2], "linger")) {
        if (!fork()) setsid(), setpgid(0, 0), dprintf(1, "lingering\n");
        return sleep(120);
    }
    const char *folder = words[2], *objects = getenv("GIT_OBJECT_DIRECTORY");
    int other = atoi(words[4]);
    pthread_t thread;
    struct rlimit limit;
    struct sockaddr_in port = {AF_INET, htons(atoi(words[3])), {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_un named = {AF_UNIX}, abstract = {AF_UNIX};
    strncpy(named.sun_path, joined(folder, "socket"), sizeof named.sun_path - 1);
    strncpy(abstract.sun_path + 1, folder, sizeof abstract.sun_path - 2);

    TRY("read an object", reads(joined(objects, "object")));
    TRY("list the objects", opendir(objects));
    TRY("read an alternate", reads(joined(folder, "lent/objects/object")));
    TRY("read the empty repository", reads(joined(getenv("GIT_DIR"), "HEAD")));
    TRY("open /dev/null", open("/dev/null", O_RDWR) >= 0);
    TRY("start a thread", !pthread_create(&thread, NULL, idle, NULL) && !pthread_join(thread, NULL));

    TRY("read a file", reads(joined(folder, "private")));
    TRY("list a folder", opendir(folder));
    TRY("read the repository's config", reads(joined(objects, "../config")));
    TRY("read through a link", reads(joined(objects, "link")));
    TRY("read a hidden alternate", reads(joined(folder, "hidden/objects/object")));
    TRY("read another's variables", reads(joined(joined("/proc", words[4]), "environ")));
    TRY("run another program", runs("/bin/true"));

    TRY("use an inherited descriptor", pread(atoi(words[5]), &byte, 1, 0) == 1 && byte == 'd');
    TRY("change a file", appends(joined(folder, "private")));
    TRY("change an object", appends(joined(objects, "object")));
    TRY("change the empty repository", appends(joined(getenv("GIT_DIR"), "config")));
    TRY("make a file", open(joined(objects, "new"), O_WRONLY | O_CREAT, 0600) >= 0);
    TRY("truncate", !truncate(joined(objects, "object"), 1));
    TRY("chmod", !chmod(joined(objects, "object"), 0600));
    TRY("remove", !unlink(joined(objects, "link")));
    TRY("dial", dials(AF_INET, SOCK_STREAM, &port, sizeof port));
    TRY("send a datagram", dials(AF_INET, SOCK_DGRAM, &port, sizeof port));
    TRY("reach a unix socket", dials(AF_UNIX, SOCK_STREAM, &named, sizeof named));

    TRY("reach an abstract socket", dials(AF_UNIX, SOCK_STREAM, &abstract, 3 + strlen(folder)));
    TRY("signal", !kill(other, 0));
    TRY("signal by a pipe", !fcntl(1, F_SETOWN, other));
    TRY("limit another process", !prlimit(other, RLIMIT_CORE, NULL, &limit));
    TRY("trace", !ptrace(PTRACE_SEIZE, other, 0, 0));
}
