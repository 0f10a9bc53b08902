/* The part of PCRE2's stable interface that covey uses, for a machine that has the library and not
 * its header. A test holds it against the real one. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef uint8_t PCRE2_UCHAR8;
typedef const PCRE2_UCHAR8 *PCRE2_SPTR8;
typedef struct pcre2_real_code_8 pcre2_code_8;
typedef struct pcre2_real_match_data_8 pcre2_match_data_8;
typedef struct pcre2_real_general_context_8 pcre2_general_context_8;
typedef struct pcre2_real_compile_context_8 pcre2_compile_context_8;
typedef struct pcre2_real_match_context_8 pcre2_match_context_8;

#define PCRE2_INFO_CAPTURECOUNT 4

pcre2_code_8 *pcre2_compile_8(PCRE2_SPTR8, size_t, uint32_t, int *, size_t *,
                              pcre2_compile_context_8 *);
int pcre2_get_error_message_8(int, PCRE2_UCHAR8 *, size_t);
int pcre2_pattern_info_8(const pcre2_code_8 *, uint32_t, void *);
pcre2_match_data_8 *pcre2_match_data_create_from_pattern_8(const pcre2_code_8 *,
                                                           pcre2_general_context_8 *);
int pcre2_match_8(const pcre2_code_8 *, PCRE2_SPTR8, size_t, size_t, uint32_t, pcre2_match_data_8 *,
                  pcre2_match_context_8 *);
size_t *pcre2_get_ovector_pointer_8(pcre2_match_data_8 *);
void pcre2_match_data_free_8(pcre2_match_data_8 *);
void pcre2_code_free_8(pcre2_code_8 *);
