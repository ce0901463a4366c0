// Holds a stream up, so that `dataserver check-gpu` can see whether the others wait for it.

extern "C" __global__ void delay(unsigned long long cycles) {
#ifdef __CUDACC__
    for (const long long began = clock64(); (unsigned long long)(clock64() - began) < cycles;) {}
#endif
}
