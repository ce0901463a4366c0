/* A packet is all that a device needs to make one record's images from one of its files:
 *
 *     Packet | instructions | their constants | a Jpeg with its scan, or pixels
 *
 * A worker writes it, and checks every size and offset in it. Only the bits of the scan reach the
 * kernels unchecked. dataserver_client/protocol/packets.py mirrors what Python writes. */
#ifndef DATASERVER_PACKET_H
#define DATASERVER_PACKET_H

enum { SOURCE_JPEG, SOURCE_PIXELS, SOURCE_NONE };
enum { ORDER_RGB, ORDER_BGR, ORDER_GRAY };
/* To find a stored pixel, mirror the upright one's place first, and then swap its x and y. */
enum { MIRROR_X = 1, MIRROR_Y = 2, SWAP_AXES = 4 };
enum { STATUS_DONE, STATUS_DAMAGED, STATUS_OUT_OF_STEP, STATUS_OVERFLOW };

typedef struct {
    int kind;   /* a SOURCE */
    int source; /* where that lies, in bytes from the packet's start */
    int reason; /* why the CPU decoded it, which only the statistics read */
    int instruction_count;
    int channels, order, orientation;
    int left, top, width, height; /* the part of the upright image that the instructions read */
    /* The workspace begins with that part's pixels. Coefficients lie where the buffers will. */
    int buffers[2], scratch;
    int workspace_bytes;
    int unused;
} Packet;

/* As the file gives it: how many codes each length from 1 to 16 has, and their symbols. */
typedef struct {
    unsigned char counts[16], symbols[256];
} HuffmanTable;

/* It is followed by `intervals + 1` numbers: the bit at which each starts, and the scan's end. */
typedef struct {
    int width, height, components;
    int across, down;  /* the first component's blocks in an MCU; the others have one */
    int columns, rows; /* of MCUs */
    int first_column, first_row, kept_columns, kept_rows; /* the MCUs whose pixels are needed */
    int interval, intervals; /* the MCUs between restart markers, and the number of such runs */
    int scan;                /* where it lies, unstuffed, in bytes from this struct's start */
    int is_damaged;          /* its markers are not what the header promises */
    int unused;
    unsigned short quantizers[3][64]; /* row by row */
    HuffmanTable tables[3][2];        /* each component's, for DC and for AC */
} Jpeg;

/* This many zeros follow a scan. They cover the longest block and the reader's look-ahead. */
#define SCAN_PADDING 256
/* A block's coefficients take two bytes each, and its samples one. */
#define WORKSPACE_PER_BLOCK (3 * 64)

/* The place in a block of each coefficient, in the file's order. */
#define ZIGZAG                                                                                   \
    {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,     \
     41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,     \
     30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63}

#endif
