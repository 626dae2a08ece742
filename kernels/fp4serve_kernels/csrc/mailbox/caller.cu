// These are the kernels of a caller that reaches a layer through a mailbox. NVRTC compiles them in
// the caller's process. The client's _bound/cpu.py has the CPU's version.
//
// After `send`, the stream sleeps on the slot's wake words, which holds no SM. Those words are only
// a hint: `receive` accepts nothing but answers with the slot's sequence number, and if it has been
// woken too soon, one CTA waits for them. Every loop that waits ends at a deadline.
#include "mailbox/receive.cuh"
#include "mailbox/send.cuh"
