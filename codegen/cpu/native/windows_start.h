// What a DLL needs of MinGW's runtime, for one that is linked without it. zig.py says why.
#pragma once

extern "C" {

// For each thread, the loader copies the sections named .tls$..., which the linker has sorted by name.
__attribute__((section(".tls"))) char _tls_start = 0;
__attribute__((section(".tls$ZZZ"))) char _tls_end = 0;
unsigned _tls_index = 0;

struct TlsDirectory {  // IMAGE_TLS_DIRECTORY64
  char *start, *end;
  unsigned* index;
  void* callbacks;
  unsigned zero_fill, characteristics;
};
extern const TlsDirectory _tls_used = {&_tls_start, &_tls_end, &_tls_index, nullptr, 0, 0};

int DllMainCRTStartup(void*, unsigned, void*) {
  asm("" : : "r"(&_tls_used));  // or the linker would drop it
  return 1;
}

// A stack grows only when its guard page is touched. So a function with a large frame first calls this, which touches
// each page of the frame from the top.
#ifdef __x86_64__  // the size is in rax, and no register may change
__attribute__((naked)) void ___chkstk_ms() {
  asm(R"(
      push %rax
      push %rcx
      lea 24(%rsp), %rcx
  1:  cmp $4096, %rax
      jb 2f
      sub $4096, %rcx
      sub $4096, %rax
      test %rax, (%rcx)
      jmp 1b
  2:  sub %rax, %rcx
      test %rax, (%rcx)
      pop %rcx
      pop %rax
      ret)");
}
#else  // the size is 16 times x15, and only x16 and x17 may change
__attribute__((naked)) void __chkstk() {
  asm(R"(
      mov x16, sp
      sub x17, x16, x15, lsl #4
  1:  sub x16, x16, #4096
      cmp x16, x17
      csel x16, x16, x17, hi
      ldr xzr, [x16]
      b.hi 1b
      ret)");
}
#endif
}
