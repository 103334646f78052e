// What XLA asks of CUDA's runtime, NVML, cuDNN and cuBLAS. The real ones reject this driver.
#include "mock.h"

static const char* const MESSAGE = "says the mock";

int cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
int cudaRuntimeGetVersion(int* version) { GIVE(version, CUDA_VERSION); }
const char* cudaGetErrorName(int status) { return MESSAGE; }
const char* cudaGetErrorString(int status) { return MESSAGE; }

enum { NVML_NOT_FOUND = 6 };

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** handle) { return NVML_NOT_FOUND; }
const char* nvmlErrorString(int status) { return MESSAGE; }

int nvmlSystemGetDriverVersion(char* version, unsigned size) {
  snprintf(version, size, "590.44.01");
  return 0;
}

// A version's parts are asked for by number: major, minor and patch.
int cudnnGetProperty(int part, int* value) { GIVE(value, ((int[]){9, 99, 0})[part]); }
size_t cudnnGetVersion(void) { return 99900; }
int cudnnCreate(void** handle) { GIVE(handle, malloc(1)); }

int cublasGetProperty(int part, int* value) { GIVE(value, ((int[]){13, 2, 0})[part]); }
int cublasGetVersion_v2(void* handle, int* version) { GIVE(version, 130200); }
const char* cublasGetStatusString(int status) { return MESSAGE; }

// Of cuBLAS's products, XLA needs only cublasLtMatmul. Each of its descriptors is an array of
// attributes here, by their numbers in cublasLt.h.
typedef long* Descriptor;
enum { TYPE, ORDER, ROWS, COLUMNS, LEADING_DIMENSION, BATCH_COUNT, BATCH_STRIDE };
enum { TRANSPOSES_A = 3, TRANSPOSES_B = 4, EPILOGUE = 7, MOST_ATTRIBUTES = 64 };

int cublasCreate_v2(Descriptor* made) { GIVE(made, calloc(MOST_ATTRIBUTES, sizeof(long))); }

int cublasLtMatrixLayoutCreate(Descriptor* made, int type, long rows, long columns, long leading) {
  cublasCreate_v2(made);
  Descriptor layout = *made;
  layout[TYPE] = type;
  layout[ROWS] = rows;
  layout[COLUMNS] = columns;
  layout[LEADING_DIMENSION] = leading;
  layout[BATCH_COUNT] = 1;
  return 0;
}

int cublasLtMatmulDescSetAttribute(Descriptor of, int number, const void* value, size_t size) {
  memcpy(of + number, value, size);
  return 0;
}

int cublasLtMatmulDescGetAttribute(Descriptor of, int number, void* value, size_t size) {
  memcpy(value, of + number, size);
  return 0;
}

#define SAME_AS(original, name) extern __typeof(original) name __attribute__((alias(#original)))

SAME_AS(cublasCreate_v2, cublasLtCreate);
SAME_AS(cublasCreate_v2, cublasLtMatmulDescCreate);
SAME_AS(cublasCreate_v2, cublasLtMatmulPreferenceCreate);
SAME_AS(cublasLtMatmulDescSetAttribute, cublasLtMatrixLayoutSetAttribute);
SAME_AS(cublasLtMatmulDescGetAttribute, cublasLtMatrixLayoutGetAttribute);

int cublasLtMatmulAlgoConfigGetAttribute(void* algorithm, int number, void* value, size_t size) {
  memset(value, 0, size);
  return 0;
}

// There is one algorithm, and it needs no workspace.
int cublasLtMatmulAlgoGetHeuristic(void* handle, Descriptor product, Descriptor a, Descriptor b,
                                   Descriptor c, Descriptor d, Descriptor preference, int most,
                                   void* results, int* count) {
  enum { RESULT_BYTES = 96 };
  memset(results, 0, RESULT_BYTES);
  GIVE(count, 1);
}

int cublasLtMatmul(void* handle, Descriptor product, const unsigned* alpha, void* a,
                   Descriptor a_layout, void* b, Descriptor b_layout, const unsigned* beta, void* c,
                   Descriptor c_layout, void* d, Descriptor d_layout, void* algorithm,
                   void* workspace, size_t workspace_bytes, CUstream stream) {
  void* matrices[] = {a, b, c, d};
  Descriptor layouts[] = {a_layout, b_layout, c_layout, d_layout};
  char* arguments;
  size_t size;
  FILE* text = open_memstream(&arguments, &size);
  fprintf(text, "%ld %ld %ld %u %u", product[TRANSPOSES_A], product[TRANSPOSES_B],
          product[EPILOGUE], *alpha, *beta);
  for (int i = 0; i < 4; i++) {
    fprintf(text, " %lu", (unsigned long)matrices[i]);
    for (int number = TYPE; number <= BATCH_STRIDE; number++)
      fprintf(text, " %ld", layouts[i][number]);
  }
  fclose(text);
  return enqueue(stream, CU_GRAPH_NODE_TYPE_KERNEL, "matmul", arguments);
}
