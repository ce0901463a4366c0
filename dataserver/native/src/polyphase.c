/* Resamples audio. The order of the additions is fixed, so that every CPU gives the same bytes. */
#include "native.h"

typedef float Lanes __attribute__((vector_size(32)));

INLINE void filter_samples(const Polyphase *job) {
    Size place = 0, phase = job->phase, step = job->down / job->up, rest = job->down % job->up;
    for (Size n = 0; n < job->count; n++) {
        const uint8_t *samples = job->source + 4 * place;
        const uint8_t *weights = job->weights + 4 * phase * job->taps;
        Lanes sums[POLYPHASE_LANES / 8] = {0};
        for (Size tap = 0; tap < job->taps; tap += POLYPHASE_LANES)
            for (int part = 0; part < POLYPHASE_LANES / 8; part++) {
                Lanes sample, weight;
                memcpy(&sample, samples + 4 * (tap + 8 * part), sizeof sample);
                memcpy(&weight, weights + 4 * (tap + 8 * part), sizeof weight);
                sums[part] += sample * weight;
            }
        Lanes sum = (sums[0] + sums[2]) + (sums[1] + sums[3]);
        float even = (sum[0] + sum[4]) + (sum[2] + sum[6]);
        float total = even + ((sum[1] + sum[5]) + (sum[3] + sum[7]));
        memcpy(job->target + 4 * n, &total, 4);
        place += step;
        if ((phase += rest) >= job->up) {
            phase -= job->up;
            place++;
        }
    }
}

static void polyphase_plain(const Polyphase *job) { filter_samples(job); }

#if HAVE_AVX2
AVX2 static void polyphase_avx2(const Polyphase *job) { filter_samples(job); }
#endif

void polyphase(const Polyphase *job) { BEST(polyphase)(job); }
