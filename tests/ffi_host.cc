// Stands in for XLA on a CPU that JAX is not installed for: calls one compiled program.
// Usage: ffi_host ARGUMENTS FILE...  Each file is a buffer, and the results are written back.

#include <fstream>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* qjax_program(XLA_FFI_CallFrame*);

static std::vector<std::thread> helpers;

static XLA_FFI_Error* schedule(XLA_FFI_ThreadPool_Schedule_Args* request) {
  helpers.emplace_back(request->task, request->data);
  return nullptr;
}

int main(int count, char** words) {
  const int arguments = std::stoi(words[1]), total = count - 2;
  std::vector<std::string> contents(total);
  std::vector<XLA_FFI_Buffer> buffers(total);
  std::vector<void*> pointers(total);
  for (int i = 0; i < total; ++i) {
    std::ifstream file(words[2 + i], std::ios::binary);
    contents[i].assign(std::istreambuf_iterator<char>(file), {});
    buffers[i].data = contents[i].data();
    pointers[i] = &buffers[i];
  }

  XLA_FFI_Api api = {};
  api.XLA_FFI_ThreadPool_Schedule = schedule;
  XLA_FFI_CallFrame frame = {};
  frame.api = &api;
  frame.args.size = arguments;
  frame.args.args = pointers.data();
  frame.rets.size = total - arguments;
  frame.rets.rets = pointers.data() + arguments;
  if (qjax_program(&frame)) return 1;
  for (auto& helper : helpers) helper.join();

  for (int i = arguments; i < total; ++i) std::ofstream(words[2 + i], std::ios::binary) << contents[i];
}
