/* Calls the public API of a loaded libjpeg-turbo, without its headers. It reports errors by longjmp, which needs C. */
#include <setjmp.h>
#include <stddef.h>
#include <string.h>

typedef struct JpegDecoder JpegDecoder;

/* libjpeg's jpeg_error_mgr. */
typedef struct {
    void (*error_exit)(JpegDecoder *);
    void (*emit_message)(JpegDecoder *, int);
    void (*other_methods[3])(void);
    int message_code, message_parameters[20], trace_level;
    void *reserved[16];
} JpegErrorManager;

/* Starts with jpeg_decompress_struct, whose fields up to `output_scanline` ABI versions 62, 70 and 80 share. */
struct JpegDecoder {
    JpegErrorManager *errors;
    void *memory_manager, *progress_monitor, *client_data;
    int is_decompressor, global_state;
    void *source;
    unsigned image_width, image_height;
    int component_count, color_space, output_color_space;
    unsigned scale_numerator, scale_denominator;
    double output_gamma;
    int output_options[12];
    unsigned output_width, output_height;
    int output_color_components, output_components, recommended_row_count, color_count;
    void *colormap;
    unsigned output_scanline;
    void *other_fields[128];
    JpegErrorManager error_manager;
    jmp_buf error_target;
};

/* In the order of FUNCTION_NAMES in jpeg_decoder.py, the only module whose copy of these variables is set. */
static struct {
    JpegErrorManager *(*std_error)(JpegErrorManager *);
    void (*create_decompress)(JpegDecoder *, int, size_t);
    void (*destroy_decompress)(JpegDecoder *);
    void (*mem_src)(JpegDecoder *, const unsigned char *, unsigned long);
    int (*read_header)(JpegDecoder *, int);
    int (*start_decompress)(JpegDecoder *);
    void (*crop_scanline)(JpegDecoder *, unsigned *, unsigned *);
    unsigned (*skip_scanlines)(JpegDecoder *, unsigned);
    unsigned (*read_scanlines)(JpegDecoder *, unsigned char **, unsigned);
    int (*finish_decompress)(JpegDecoder *);
} libjpeg;
static int libjpeg_version;
static size_t libjpeg_struct_size;

static inline void jpeg_on_error(JpegDecoder *decoder) { longjmp(decoder->error_target, 1); }

/* A negative level is a warning, after which libjpeg would fill in the missing pixels. */
static inline void jpeg_on_message(JpegDecoder *decoder, int level) { if (level < 0) jpeg_on_error(decoder); }

/* The functions below return 0 after an error or a warning. Call jpeg_close after jpeg_create or jpeg_open in any case. */
static inline int jpeg_create(JpegDecoder *decoder) {
    memset(decoder, 0, sizeof *decoder);
    decoder->errors = libjpeg.std_error(&decoder->error_manager);
    decoder->errors->error_exit = jpeg_on_error;
    decoder->errors->emit_message = jpeg_on_message;
    if (setjmp(decoder->error_target)) return 0;
    libjpeg.create_decompress(decoder, libjpeg_version, libjpeg_struct_size);
    return 1;
}

static inline void jpeg_close(JpegDecoder *decoder) { libjpeg.destroy_decompress(decoder); }

/* jpeg_CreateDecompress checks the ABI version and then the structure's size, and its errors carry the expected value. */
static inline int jpeg_bind(const size_t *addresses) {
    JpegDecoder decoder;
    memcpy(&libjpeg, addresses, sizeof libjpeg);
    if (!jpeg_create(&decoder) && !libjpeg_version) libjpeg_version = decoder.errors->message_parameters[0];
    jpeg_close(&decoder);
    if (!jpeg_create(&decoder) && !libjpeg_struct_size) libjpeg_struct_size = decoder.errors->message_parameters[0];
    jpeg_close(&decoder);
    return (libjpeg_version == 62 || libjpeg_version == 70 || libjpeg_version == 80) &&
           libjpeg_struct_size > offsetof(JpegDecoder, other_fields) &&
           libjpeg_struct_size <= offsetof(JpegDecoder, error_manager);
}

static inline int jpeg_open(JpegDecoder *decoder, const unsigned char *data, size_t size) {
    if (!jpeg_create(decoder)) return 0;
    if (setjmp(decoder->error_target)) return 0;
    libjpeg.mem_src(decoder, data, (unsigned long)size);
    return libjpeg.read_header(decoder, 1) == 1;
}

/* Widens the columns given by `left` and `width` to start at a block boundary. */
static inline int jpeg_start(JpegDecoder *decoder, unsigned *left, unsigned *width) {
    if (setjmp(decoder->error_target)) return 0;
    libjpeg.start_decompress(decoder);
    libjpeg.crop_scanline(decoder, left, width);
    return 1;
}

/* Rows between the previous call's and `top` are entropy-decoded only. */
static inline int jpeg_read_rows(JpegDecoder *decoder, unsigned top, unsigned bottom, unsigned char *output, size_t stride) {
    if (setjmp(decoder->error_target)) return 0;
    if (top > decoder->output_scanline) libjpeg.skip_scanlines(decoder, top - decoder->output_scanline);
    while (decoder->output_scanline < bottom) {
        unsigned char *row = output + (decoder->output_scanline - top) * stride;
        if (decoder->output_scanline < top || !libjpeg.read_scanlines(decoder, &row, 1)) return 0;
    }
    return 1;
}

static inline int jpeg_finish(JpegDecoder *decoder) {
    if (setjmp(decoder->error_target)) return 0;
    return libjpeg.finish_decompress(decoder);
}
