/** The most that one block of a frame holds. */
export const BLOCK_BYTES: number = 128 * 1024;
/** The most content that goes through a codec in one call. An archive that fits is coded in one shot. */
export const BATCH_BYTES: number = 16 * BLOCK_BYTES;
/** The most that a batch takes in a frame, or that a decoder gives back with what it had held over. */
export const MAX_BATCH_BYTES: number = BATCH_BYTES + 2 * BLOCK_BYTES;
/** Up to here, handing work to another thread costs about as much as doing it. */
export const INLINE_BYTES: number = 128 * 1024;
