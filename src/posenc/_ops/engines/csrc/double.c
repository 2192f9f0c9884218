/* float64 arithmetic for any processor. */
#include "job.h"

typedef double real;
#define DOUBLE
#define LANES 4
#define WORK work_double
#include "body.h"
