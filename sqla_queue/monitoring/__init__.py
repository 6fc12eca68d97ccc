"""Looking at a running queue from outside: the doctor, metrics, traces and logs."""
