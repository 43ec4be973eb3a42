/* Sums the ranks. With `crash N`, `leave N` or `wait N`, rank N does that first. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size, sum;
    char host[64];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc == 3 && rank == atoi(argv[2])) {
        printf("about to %s\n", argv[1]);
        fflush(stdout);
        if (!strcmp(argv[1], "crash")) raise(SIGKILL);
        if (!strcmp(argv[1], "leave")) return 0;
        sleep(600);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    gethostname(host, sizeof host);
    printf("%s: rank %d of %d, sum %d\n", host, rank, size, sum);
    return MPI_Finalize();
}
