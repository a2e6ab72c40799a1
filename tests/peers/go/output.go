package main

import (
	"encoding/json"
	"log"
	"sync"
)

// output writes answers and events, a whole line at a time, from any goroutine.
type output struct {
	mutex   sync.Mutex
	encoder *json.Encoder
}

func (o *output) write(value any) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if err := o.encoder.Encode(value); err != nil {
		// The test has gone; carrying on would consume messages that nobody sees.
		log.Fatal(err)
	}
}
