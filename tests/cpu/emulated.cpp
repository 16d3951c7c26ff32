// Calls functions for another process, whose memory they see at its own addresses. emulated.py runs this under QEMU.
//
// The first touch of a page faults, and copies it in. When the function returns, the words that it changed are written
// back and the pages are dropped. So any entry point can be called, whatever its arguments point to.
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <map>
#include <mutex>
#include <tuple>

using Word = unsigned long;
constexpr Word PAGE = 4096, WORDS = PAGE / sizeof(Word);

struct Request {
  Word function;
  std::array<Word, 16> words;
  std::array<double, 8> floats;
};

int memory;                                      // the other process's, as a file
std::map<Word, std::array<Word, WORDS>> copied;  // each page, as it was
std::mutex lock;

// glibc's clears whole lines with `dc zva`, and QEMU 7.2 resumes wrongly after a fault in that instruction.
extern "C" void* memset(void* to, int value, size_t size) {
  for (size_t at = 0; at < size; at++) static_cast<volatile char*>(to)[at] = value;
  return to;
}

void copy_in(int, siginfo_t* fault, void*) {
  const Word page = Word(fault->si_addr) / PAGE * PAGE;
  const std::lock_guard<std::mutex> held(lock);
  if (copied.count(page)) return;  // by another thread
  Word* words = copied[page].data();
  if (pread(memory, words, PAGE, page) != PAGE) fprintf(stderr, "there is no memory at %p\n", fault->si_addr), abort();
  void* fresh = mmap(nullptr, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mremap(memcpy(fresh, words, PAGE), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, page);  // so none sees it half filled
}

void write_back() {
  for (const auto& [page, before] : copied) {
    Word* now = reinterpret_cast<Word*>(page);
    for (Word first = memcmp(now, before.data(), PAGE) ? 0 : WORDS, end; first < WORDS; first = end + 1) {
      for (end = first; end < WORDS && now[end] != before[end];) end++;
      if (end > first && pwrite(memory, now + first, (end - first) * sizeof(Word), Word(now + first)) < 0) abort();
    }
    munmap(now, PAGE);
  }
  copied.clear();
}

int main(int, char** arguments) {
  memory = atoi(arguments[1]);
  struct sigaction action = {};
  action.sa_sigaction = copy_in, action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  const Word loader[] = {Word(dlopen), Word(dlsym)};
  write(1, loader, sizeof loader);
  for (Request request; read(0, &request, sizeof request) == sizeof request;) {
    // Words and floats have registers of their own, so this passes the arguments of any signature.
    const auto call = [&](auto... all) { return reinterpret_cast<Word (*)(decltype(all)...)>(request.function)(all...); };
    const Word result = std::apply(call, std::tuple_cat(request.words, request.floats));
    write_back();
    write(1, &result, sizeof result);
  }
}
