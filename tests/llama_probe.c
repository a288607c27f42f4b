/* Asks llama.cpp's own library what it makes of a GGUF file. It answers on standard output, in raw 32-bit numbers.
 *   llama_probe FILE tokens               reads texts that each end in a 0 byte; gives each one's count and tokens
 *   llama_probe FILE logits LENGTH STEP   reads sequences of LENGTH tokens, runs STEP at a time; gives all their logits
 *   llama_probe FILE embeddings LENGTH STEP   the same, with each token's embedding */
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int tokenize(const struct llama_vocab *vocabulary) {
    char *text = NULL;
    size_t room = 0;
    for (ssize_t length; (length = getdelim(&text, &room, 0, stdin)) > 0;) {
        llama_token *tokens = malloc((size_t)(4 * length + 8) * sizeof *tokens);
        int32_t count = llama_tokenize(vocabulary, text, (int32_t)length - 1, tokens, 4 * (int32_t)length + 8, true, true);
        if (count < 0) return 1;
        fwrite(&count, sizeof count, 1, stdout), fwrite(tokens, sizeof *tokens, (size_t)count, stdout);
        free(tokens);
    }
    return 0;
}

static int predict(struct llama_model *model, int length, int step, int threads, bool embeds) {
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = (uint32_t)length;
    settings.n_ubatch = (uint32_t)step;
    settings.n_threads = settings.n_threads_batch = threads;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.embeddings = embeds, settings.pooling_type = LLAMA_POOLING_TYPE_NONE;
    struct llama_context *context = llama_init_from_model(model, settings);
    if (!context) return 1;
    struct llama_batch batch = llama_batch_init(length, 0, 1);
    size_t size = (size_t)(embeds ? llama_model_n_embd(model) : llama_vocab_n_tokens(llama_model_get_vocab(model)));
    batch.n_tokens = length;
    for (int i = 0; i < length; i++) batch.pos[i] = i, batch.n_seq_id[i] = 1, batch.seq_id[i][0] = 0, batch.logits[i] = 1;
    while (fread(batch.token, sizeof *batch.token, (size_t)length, stdin) == (size_t)length) {
        llama_memory_clear(llama_get_memory(context), true);
        if (llama_decode(context, batch)) return 1;
        fwrite(embeds ? llama_get_embeddings(context) : llama_get_logits(context), sizeof(float), size * (size_t)length, stdout);
    }
    return 0;
}

int main(int count, char **arguments) {
    if (count < 3) return 2;
    llama_backend_init();
    ggml_backend_load_all();
    struct llama_model_params settings = llama_model_default_params();
    settings.vocab_only = !strcmp(arguments[2], "tokens");
    struct llama_model *model = llama_model_load_from_file(arguments[1], settings);
    if (!model) return 1;
    const char *threads = getenv("OMP_NUM_THREADS");
    if (settings.vocab_only) return tokenize(llama_model_get_vocab(model));
    return predict(model, atoi(arguments[3]), atoi(arguments[4]), threads ? atoi(threads) : 2, !strcmp(arguments[2], "embeddings"));
}
