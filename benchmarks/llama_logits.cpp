// Usage: llama_logits MODEL OUTPUT TOKEN...
// Writes llama.cpp's float32 logits at every position. The last few tokens are decoded one at a time, from its cache.

#include <cstdio>
#include <cstdlib>

#include "llama.h"

int main(int argc, char** argv) {
    llama_backend_init();
    llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = 256;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    llama_context* context = llama_init_from_model(model, settings);
    if (!context) return 1;

    const int count = argc - 3, decoded = 4, vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    llama_batch batch = llama_batch_init(count, 0, 1);
    FILE* output = fopen(argv[2], "wb");
    for (int start = 0; start < count; start += batch.n_tokens) {
        batch.n_tokens = start ? 1 : count - decoded;
        for (int i = 0; i < batch.n_tokens; i++) {
            batch.token[i] = atoi(argv[3 + start + i]);
            batch.pos[i] = start + i;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = 0;
            batch.logits[i] = true;
        }
        if (llama_decode(context, batch)) return 1;
        for (int i = 0; i < batch.n_tokens; i++) fwrite(llama_get_logits_ith(context, i), 4, vocabulary, output);
    }
    return fclose(output);
}
