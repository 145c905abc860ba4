/* Runs under qemu for arm_emulator.py: maps the memory that they share, and calls each function that it is sent.

   It is compiled with SHARED_AT, SHARED_BYTES, and LIBRARY, which lists the C functions that a kernel may call. */
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **arguments) {
    int access = PROT_READ | PROT_WRITE | PROT_EXEC;
    if (mmap((void *)SHARED_AT, SHARED_BYTES, access, MAP_SHARED | MAP_FIXED, atoi(arguments[1]), 0) == MAP_FAILED)
        return 1;
    void *library[] = {LIBRARY};
    write(STDOUT_FILENO, library, sizeof library);
    long call[4]; /* a function and its three arguments */
    while (read(STDIN_FILENO, call, sizeof call) == sizeof call) {
        ((void (*)(long, long, long))call[0])(call[1], call[2], call[3]);
        write(STDOUT_FILENO, "", 1);
    }
    return 0;
}
