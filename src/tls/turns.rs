//! Guesses, from encrypted bytes alone, whether a spliced connection has a call in flight.
//!
//! It has one if the caller spoke last. But after a TLS 1.3 handshake most servers send a session ticket or two, which
//! can cross the first request, and must not be taken for its answer.

/// More than the end of a client's handshake, and less than any review.
const HANDSHAKE_END: usize = 400;
/// More than a server's request for another hello, and less than any certificate.
const HELLO_RETRY: usize = 200;
const RECORD_HEADER: usize = 5;

#[derive(Default)]
pub(crate) struct Turns {
    pub awaits_answer: bool,
    from_webhook: usize,
    /// What the caller has sent since the webhook's certificate.
    from_caller: usize,
    /// The lengths of the webhook's first records since then.
    records: Vec<usize>,
    header: Vec<u8>,
    left_of_record: usize,
}

impl Turns {
    pub fn caller_sent(&mut self, bytes: &[u8]) {
        if self.from_webhook > HELLO_RETRY {
            self.from_caller = self.from_caller.saturating_add(bytes.len());
        }
        self.awaits_answer = self.from_caller == 0 || self.from_caller > HANDSHAKE_END;
    }

    pub fn webhook_sent(&mut self, mut bytes: &[u8]) {
        self.from_webhook = self.from_webhook.saturating_add(bytes.len());
        while self.may_be_tickets() {
            let skipped = self.left_of_record.min(bytes.len());
            self.left_of_record -= skipped;
            let Some((&byte, rest)) = bytes.get(skipped..).and_then(<[u8]>::split_first) else { break };
            bytes = rest;
            self.header.push(byte);
            if let Ok([.., high, low]) = <[u8; RECORD_HEADER]>::try_from(&*self.header) {
                self.header.clear();
                self.left_of_record = u16::from_be_bytes([high, low]).into();
                self.records.extend((self.from_caller > 0).then_some(self.left_of_record));
            }
        }
        self.awaits_answer &= self.from_caller > 0 && self.may_be_tickets();
    }

    /// Two tickets are of one length.
    fn may_be_tickets(&self) -> bool {
        match *self.records {
            [first, second] => first == second,
            _ => self.records.len() < 2,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Positive lengths are the caller's bytes, and negative ones the webhook's records.
    fn awaits_answer(lengths: &[i32]) -> bool {
        let mut turns = Turns::default();
        for &length in lengths {
            let body = vec![0; length.unsigned_abs() as usize];
            if length > 0 {
                turns.caller_sent(&body);
            } else {
                let record = [&[23, 3, 3], &(body.len() as u16).to_be_bytes()[..], &body].concat();
                record.chunks(3).for_each(|piece| turns.webhook_sent(piece));
            }
        }
        turns.awaits_answer
    }

    #[test]
    fn a_session_ticket_is_no_answer() {
        let handshake = [1500, -122, -900];
        for (rest, expected) in [
            (&[][..], false),
            (&[64, -250, -250], false),
            (&[64, 2000], true),
            (&[2064, -250], true),
            (&[64, -250, 2000, -250], true),
            (&[2064, -250, -250, -300], false),
            (&[2064, -500, -300], false),
            (&[2064, -500, -300, 2000], true),
            (&[2064, -300, 2000, -300, 2000, -300], false),
        ] {
            assert_eq!(awaits_answer(&[&handshake, rest].concat()), expected, "{rest:?}");
        }
        assert!(awaits_answer(&[1500, -88, 500, -122, -900, 2064, -250, -250]), "after a second hello");
    }
}
